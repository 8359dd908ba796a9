"""The manual's examples run, its links lead somewhere, and it names every setting."""

import re
import subprocess
import sys
from pathlib import Path

import pytest

from core import algorithms
from core.config.explain import keys_of
from core.config.sections import Config
from tests.parts.launch import ROOT, command

PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]


def blocks(page, language):
    return re.findall(rf"```{language}\n(.*?)```", (ROOT / "docs" / page).read_text(), re.DOTALL)


@pytest.mark.parametrize("example", blocks("python.md", "python"), ids=len)
def test_a_python_example_runs_as_a_script(example, monkeypatch):
    monkeypatch.setenv("PYTHONPATH", str(ROOT))
    Path("example.py").write_text(example)
    done = subprocess.run([sys.executable, "example.py"], capture_output=True, text=True, check=False)
    assert done.returncode == 0, done.stderr


def test_the_environment_example_trains():
    Path("my_envs.py").write_text(blocks("environments.md", "python")[0])
    Path("mine.yaml").write_text(blocks("environments.md", "yaml")[0])
    assert "finished: 4,096 env steps" in command("launch", "mine.yaml").stdout


def test_every_setting_is_documented():
    text = "".join((ROOT / "docs" / page).read_text() for page in ("config.md", "algorithms.md"))
    models = [Config, *(algorithms.find(name).Settings for name in algorithms.NAMES)]
    names = {key[-1] for model in models for key in keys_of(model)}
    assert [name for name in sorted(names) if not re.search(rf"(`|\.|\{{|, |## ){name}\b", text)] == []


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_somewhere(page):
    for target, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", page.read_text()):
        path = page.parent / target if target else page
        assert path.exists(), target
        if anchor:
            headings = re.findall(r"^#+ (.*)", path.read_text(), re.MULTILINE)
            assert anchor in [heading.lower().replace(" ", "-") for heading in headings]
