"""The manual's examples and the notebooks run as written."""

import re
import shlex
import subprocess
import sys

import matplotlib.pyplot as plt
import pytest

from mptjax.design import layout
from mptjax.design.descent import Stage
from tests.support import ROOT

BLOCK = re.compile(r"^```(python|sh|toml)\n(.*?)^```", re.MULTILINE | re.DOTALL)
PAGES = [
    page for page in (ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))) if BLOCK.search(page.read_text("utf-8"))
]


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_examples(page, tmp_path, monkeypatch, run):
    """Each page starts in the demo's folder. A TOML block is saved under the name in its first line."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(layout, "STAGES", (Stage(40, 1, 0.03),))
    assert run("demo", ".")[0] == 0
    names = {}
    for language, code in BLOCK.findall(page.read_text("utf-8")):
        if language == "python":
            exec(code, names)
        elif language == "toml":
            (tmp_path / code.split()[1]).write_text(code, "utf-8")
        else:
            for line in re.findall(r"^mptjax (.*)", code, re.MULTILINE):
                status, _, error = run(*shlex.split(line, comments=True))
                assert status == 0, error
    plt.close("all")


def test_links_lead_somewhere():
    for page in (ROOT / "README.md", *ROOT.glob("docs/*.md")):
        for target in re.findall(r"\]\((?!http)([^)#]+)", page.read_text("utf-8")):
            assert (page.parent / target).exists(), f"{page.name}: {target}"


@pytest.mark.parametrize("notebook", sorted(ROOT.glob("notebooks/*.ipynb")), ids=lambda path: path.stem)
def test_notebook(notebook, tmp_path, monkeypatch):
    monkeypatch.setenv("MPTJAX_QUICK", "1")
    script = "import sys, nbclient, nbformat; nbclient.execute(nbformat.read(sys.argv[1], 4), timeout=600)"
    found = subprocess.run([sys.executable, "-c", script, notebook], cwd=tmp_path, capture_output=True, text=True)
    assert found.returncode == 0, found.stderr[-3000:]
