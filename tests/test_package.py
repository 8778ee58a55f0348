"""Promises of the package as a whole."""

import ast
import re
import subprocess
import sys

import mptjax as mpt
from tests.support import ROOT

LAYERS = [
    "version errors progress",
    "arrays",
    "lanes series metrics",
    "blocks",
    "physics",
    "rig",
    "results",
    "simulation uncertainty solve",
    "survey",
    "smooth faults design flow",
    "io",
    "denoise",
    "pipelines",
    "calibration training",
    "plot batch",
    "report",
    "cli",
    "__main__ __init__",
]


def test_imports_run_one_way():
    level = {name: number for number, names in enumerate(LAYERS) for name in names.split()}
    for path in (ROOT / "mptjax").rglob("*.py"):
        own = path.relative_to(ROOT / "mptjax").parts[0].removesuffix(".py")
        for node in ast.walk(ast.parse(path.read_text("utf-8"))):
            if isinstance(node, ast.ImportFrom) and node.module.startswith("mptjax"):
                for name in node.module.split(".")[1:2] or [alias.name for alias in node.names]:
                    assert name == own or level[name] < level[own], f"{path} imports {name}"


def test_importing_is_light_and_changes_no_setting():
    script = """
import sys, mptjax, mptjax.cli.app
assert "jax" not in sys.modules
import jax
before = dict(jax.config.values)
mptjax.locate, mptjax.track, mptjax.track_hybrid, mptjax.denoise.wavelet, mptjax.load_rig
assert not {"flax", "matplotlib"} & set(sys.modules)
assert all(jax.config.values[name] == value for name, value in before.items())
"""
    subprocess.run([sys.executable, "-c", script], check=True, cwd=ROOT)


def test_every_public_name_loads_and_is_in_the_manual():
    manual = set(re.findall(r"\w+", (ROOT / "docs" / "api.md").read_text("utf-8")))
    for module in (mpt, mpt.denoise, mpt.flow, mpt.plot):
        for name in module.__all__:
            assert getattr(module, name) is not None
            assert name in manual, name
