"""Cores, devices and the notebook's progress bar."""

import os
import subprocess
import sys
import threading
import types

import pytest

from mptjax._runtime import progress
from mptjax._runtime.threads import cores, in_parallel
from tests.support import ROOT

ON_THE_SECOND_DEVICE = """
import jax, numpy as np, mptjax as mpt
rig, second = mpt.scenario("cube").rig, jax.devices()[1]
readings = np.asarray(rig.measure(np.full(3, 0.04), np.full(3, 0.03)))
assert mpt.locate(rig, jax.device_put(readings, second)).position.devices() == {second}
with jax.default_device(second):
    assert mpt.locate(rig, jax.numpy.asarray(readings)).position.devices() == {second}
"""


@pytest.mark.parametrize(
    ("files", "most"),
    [
        ({"cpu.max": "50000 100000\n"}, 1),
        ({"cpu.max": "max 100000\n"}, None),
        ({"cpu/cpu.cfs_quota_us": "100000\n", "cpu/cpu.cfs_period_us": "100000\n"}, 1),
        ({"cpu/cpu.cfs_quota_us": "-1\n", "cpu/cpu.cfs_period_us": "100000\n"}, None),
    ],
)
def test_a_containers_quota_limits_the_cores(tmp_path, files, most):
    (tmp_path / "cpu").mkdir()
    for name, text in files.items():
        (tmp_path / name).write_text(text)
    assert cores(tmp_path) == (most or cores(tmp_path / "nothing"))


def test_results_are_on_the_chosen_device():
    environment = os.environ | {"JAX_NUM_CPU_DEVICES": "2"}
    subprocess.run([sys.executable, "-c", ON_THE_SECOND_DEVICE], env=environment, cwd=ROOT, check=True)


def test_a_long_call_shows_a_bar_in_a_notebook(monkeypatch):
    shown, halfway = [], threading.Event()

    def update(content, raw):
        shown.append(content["text/plain"])
        if shown[-1] == "Tracking 50% waiting":
            halfway.set()

    monkeypatch.setitem(sys.modules, "ipykernel", types.ModuleType("ipykernel"))
    monkeypatch.setattr("IPython.display.display", lambda *_, **__: types.SimpleNamespace(update=update))
    with progress.watched("Tracking"):
        pass
    assert not shown
    monkeypatch.setattr(progress, "PATIENCE", 0)
    with progress.watched("Tracking"), progress.stage(0, 0.5):
        in_parallel(abs, range(4))
        with progress.remarking("waiting"):
            assert halfway.wait(30)
    assert shown[-1] == ""
