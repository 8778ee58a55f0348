"""The cache of compiled code, as new processes use it."""

import os
import subprocess
import sys

from tests.support import ROOT

COUNTING = """
import jax
jax.monitoring.register_event_listener(lambda event, **_: print(event.rpartition("/")[2]))
"""
COMMAND = f"""
import sys
from mptjax.cli import app, demo
{COUNTING}
demo.run = lambda _: jax.jit(lambda x: jax.numpy.sin(x) @ x)(jax.numpy.ones((8, 8))) is None
sys.argv = ["mptjax", "demo"]
app.main()
"""
PYTHON = f"""
import sys
import numpy as np
import mptjax as mpt
{COUNTING}
class Scaled(mpt.Source):
    def field(self, offset, moment):
        return float(sys.argv[1]) * mpt.Dipole().field(offset, moment)

rig = mpt.Rig.triaxial(np.eye(3), source=Scaled() if sys.argv[1:] else None)
settings = jax.config.values
print(f"={{mpt.sensitivity(rig, np.zeros(3), np.ones(3)).max()}}")
assert jax.config.values == settings
"""


def printed(script, *arguments, **settings):
    environment = {name: value for name, value in os.environ.items() if not name.startswith(("TF_CPP", "JAX_"))}
    call = [sys.executable, "-c", script, *arguments]
    done = subprocess.run(call, env=environment | settings, cwd=ROOT, capture_output=True, text=True)
    assert (done.returncode, done.stderr) == (0, "")
    return done.stdout.split()


def events(*arguments, **settings):
    return set(printed(*arguments, **settings)) & {"cache_hits", "cache_misses"}


def test_a_warm_run_is_quiet_and_a_damaged_entry_heals(tmp_path):
    folder = {"JAX_COMPILATION_CACHE_DIR": str(tmp_path)}
    assert events(COMMAND, **folder) == {"cache_misses"}
    for entry in tmp_path.glob("*-cache"):
        entry.write_bytes(entry.read_bytes()[:100])
    assert events(COMMAND, **folder) == {"cache_misses"}
    assert events(COMMAND, **folder) == {"cache_hits"}


def test_python_keeps_its_kernels_unless_told_not_to(tmp_path):
    home = {"HOME": str(tmp_path), "XDG_CACHE_HOME": str(tmp_path)}
    assert not events(PYTHON, **home, JAX_ENABLE_COMPILATION_CACHE="false") and not list(tmp_path.iterdir())
    assert events(PYTHON, **home) == {"cache_misses"}
    assert events(PYTHON, **home) == {"cache_hits"}


def test_a_source_that_was_edited_is_not_taken_from_the_cache(tmp_path):
    once, twice = (float(printed(PYTHON, size, JAX_COMPILATION_CACHE_DIR=str(tmp_path))[-1][1:]) for size in "12")
    assert twice == 2 * once
