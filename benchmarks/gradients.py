"""What a gradient of `track` costs: `python -m benchmarks.gradients`."""

import resource
import time

import jax
import jax.numpy as jnp
import numpy as np

import mptjax as mpt
from benchmarks.common import announce, header, row, steady


def cost():
    """On 200 × 500 frames of `cube`, by the readings and the sensors' positions. Nothing comes from a cache."""
    jax.config.update("jax_enable_compilation_cache", False)
    setup = mpt.scenario("cube")
    rig, truth = setup.rig.replace(noise=None), setup.simulate(500, seed=2027, recordings=200)

    def loss(positions, readings):
        found = mpt.track(rig.replace(positions=positions), readings, truth.times)
        return jnp.nanmean((found.position - truth.position) ** 2)

    header("200 × 500", "first call (s)", "steady (s)", "peak memory (GB)")
    arguments = jnp.asarray(rig.positions), truth.readings
    for name, function in (
        ("plain", loss),
        ("`jit`", jax.jit(loss)),
        ("`jit` of `grad`", jax.jit(jax.grad(loss, (0, 1)))),
    ):
        start = time.perf_counter()
        finite = all(np.isfinite(part).all() for part in jax.tree.leaves(function(*arguments)))
        first, later = time.perf_counter() - start, steady(lambda f=function: f(*arguments), repeats=2)
        row(name + ", not finite" * (not finite), first, later, resource.getrusage(0).ru_maxrss / 2**20)


if __name__ == "__main__":
    announce()
    cost()
