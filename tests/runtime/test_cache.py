"""The compile cache, as a command in its own process uses it."""

import os
import subprocess
import sys

from tests.support import ROOT

SCRIPT = """
import sys
from mptjax.cli import app, demo

def run(options):
    import jax
    jax.monitoring.register_event_listener(lambda event, **_: print(event.rpartition("/")[2]))
    jax.jit(lambda x: jax.numpy.sin(x) @ x)(jax.numpy.ones((8, 8)))

demo.run, sys.argv = run, ["mptjax", "demo"]
app.main()
"""


def test_a_warm_run_is_quiet_and_a_damaged_entry_heals(tmp_path):
    environment = {name: value for name, value in os.environ.items() if name != "TF_CPP_MIN_LOG_LEVEL"}
    environment["JAX_COMPILATION_CACHE_DIR"] = str(tmp_path)

    def events():
        done = subprocess.run([sys.executable, "-c", SCRIPT], env=environment, cwd=ROOT, capture_output=True, text=True)
        assert (done.returncode, done.stderr) == (0, "")
        return set(done.stdout.split()) & {"cache_hits", "cache_misses"}

    assert events() == {"cache_misses"}
    assert events() == {"cache_hits"}
    for entry in tmp_path.glob("*-cache"):
        entry.write_bytes(entry.read_bytes()[:100])
    assert events() == {"cache_misses"}
    assert events() == {"cache_hits"}
