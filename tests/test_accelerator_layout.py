"""The code's branches for accelerators give the CPU's results when run on a CPU, and lower for cuda and tpu."""

import contextlib

import jax
import numpy as np
import pytest

import mptjax as mpt
from mptjax._core.backend import on_cpu
from tests.support import CUBE, PAPER, assert_lowers_for_accelerators, simulated

BLIND, TIMES = CUBE.replace(noise=None), np.arange(60) / 1e3


@contextlib.contextmanager
def as_on_an_accelerator():
    """Traces do not record which branches they took, so they are dropped on the way in and on the way out."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(jax, "default_backend", lambda: "gpu")
        jax.clear_caches()
        assert not on_cpu()
        try:
            yield
        finally:
            jax.clear_caches()


def denoised(kind):
    return lambda y: mpt.denoise.denoise_poses(y[:, :3], y[:, 3:], denoiser=kind).position


CASES = {
    "locate": ("cube", lambda y: mpt.locate(BLIND, y).position, 2e-5),
    "track": ("cube", lambda y: mpt.track(BLIND, y, TIMES).position, 2e-5),
    "two sensors": ("paper", lambda y: mpt.track(PAPER, y, TIMES).position, 2e-5),
    "pairs": ("paper", lambda y: mpt.locate_pairs(PAPER.replace(background="none"), y).position, 2e-5),
    "bound": ("poses", lambda y: mpt.error_bound(CUBE, y[:, :3], y[:, 3:])[:, 0, 0] ** 0.5, 1e-7),
    "cnn": ("poses", denoised("cnn"), 1e-6),
    "hybrid": ("poses", denoised("hybrid"), 1e-6),
}


@pytest.mark.parametrize("name", CASES)
def test_runs_and_lowers(name):
    data, function, within = CASES[name]
    if data == "poses":
        values = np.hstack([simulated("cube").position, simulated("cube").moment])[:60]
        values += np.random.default_rng(0).normal(0, 3e-4, values.shape).astype(values.dtype)
    else:
        values = simulated(data).readings[:60]
    expected = function(values)
    with as_on_an_accelerator():
        np.testing.assert_allclose(function(values), expected, atol=within, equal_nan=False)
        assert_lowers_for_accelerators(function, values)
