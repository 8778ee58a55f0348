"""Promises of the package as a whole."""

import ast
import graphlib
import inspect
import re
import subprocess
import sys

import mptjax as mpt
from benchmarks.cases import CASES
from mptjax.cli.app import COMMANDS
from tests.support import ROOT

LAYERS = [
    "_core",
    "_runtime metrics",
    "sources",
    "rig",
    "results",
    "simulation uncertainty solve",
    "conditions design flow",
    "smooth",
    "sparse io",
    "live",
    "pipelines",
    "paper calibration",
    "denoise",
    "plot batch",
    "report",
    "__init__",
    "cli",
    "__main__",
]


def imports():
    """For each module, as its path below the package, the package's modules that it imports anywhere."""
    files = {path.relative_to(ROOT / "mptjax").with_suffix("").parts: path for path in ROOT.glob("mptjax/**/*.py")}
    found = {}
    for own, path in files.items():
        names = []
        for node in ast.walk(ast.parse(path.read_text("utf-8"))):
            if isinstance(node, ast.ImportFrom):
                assert not node.level, f"{path} has a relative import"
                names += [(*node.module.split("."), alias.name) for alias in node.names]
            elif isinstance(node, ast.Import):
                names += [(*alias.name.split("."), "") for alias in node.names]
        inner = [name[1:] for name in names if name[0] == "mptjax"]
        found[own] = {
            next(m for m in (n, (*n, "__init__"), n[:-1], (*n[:-1], "__init__")) if m in files) for n in inner
        }
    return found


def test_imports_run_one_way():
    level, graph = {name: number for number, names in enumerate(LAYERS) for name in names.split()}, imports()
    for own, others in graph.items():
        for other in others:
            assert other[0] == own[0] or level[other[0]] < level[own[0]], f"{own} imports {other}"
    graphlib.TopologicalSorter(graph).prepare()  # raises on a cycle within a layer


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


def test_every_public_function_and_command_has_a_benchmark():
    names = {f"mptjax {module.__name__.rpartition('.')[2]}" for module in COMMANDS}
    for prefix in ("", "denoise.", "flow.", "plot.", "metrics."):
        module = getattr(mpt, prefix[:-1]) if prefix else mpt
        found = {name: inspect.unwrap(getattr(module, name)) for name in module.__all__}
        names |= {prefix + name for name, value in found.items() if inspect.isfunction(value)}
    assert names - set(CASES) == set()
