"""Compiling is most of the suite's time, so all tests and the commands that they start share one cache."""

import os

import hypothesis
import jax
import jaxtyping
import matplotlib
import pytest

matplotlib.use("agg")
hypothesis.settings.register_profile("seeded", derandomize=True, database=None, deadline=None, max_examples=25)
hypothesis.settings.load_profile("seeded")
# Every call in the numerical layers has its types and shapes checked.
CHECKED = "_core sources rig uncertainty solve conditions smooth sparse live paper"
jaxtyping.install_import_hook([f"mptjax.{name}" for name in CHECKED.split()], "beartype.beartype")


@pytest.fixture(scope="session", autouse=True)
def _compilation_cache(tmp_path_factory, worker_id):
    base = tmp_path_factory.getbasetemp()
    folder = os.environ.setdefault(
        "JAX_COMPILATION_CACHE_DIR", str((base if worker_id == "master" else base.parent) / "cache")
    )
    jax.config.update("jax_compilation_cache_dir", folder)
    jax.config.update("jax_persistent_cache_min_compile_time_secs", 0.1)


@pytest.fixture
def x64():
    with jax.enable_x64():
        yield


@pytest.fixture
def run(capsys):
    """Run `mptjax` in this process: (exit status, stdout, stderr)."""
    from mptjax.cli.app import main

    return lambda *arguments: (main([str(argument) for argument in arguments]), *capsys.readouterr())
