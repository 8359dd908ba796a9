"""The manual's examples run, its links lead somewhere, it names every setting, and its site builds."""

import re
import subprocess
import sys
from pathlib import Path

import jsonschema
import pytest

import repertory
from docs import generate
from repertory.core import registry
from repertory.core.config import schema, yaml_text
from repertory.core.config.load import SHIPPED, load_config
from tests.support.launch import ROOT, command

PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").rglob("*.md"))]
PUBLIC_NAMES = {
    f"{module.__name__}.{name}"
    for module in (repertory, repertory.client, repertory.parts, repertory.native)
    for name in module.__all__
} - {"repertory.client", "repertory.parts", "repertory.native"}


def blocks(page, language):
    return re.findall(rf"```{language}\n(.*?)```", (ROOT / "docs" / page).read_text(), re.DOTALL)


def listed_members():
    """The full name of each member that the API reference asks for."""
    page = (ROOT / "docs/reference/api.md").read_text()
    entries = re.findall(r"^::: (\S+)\n +options:\n +members: \[(.*)\]", page, re.MULTILINE)
    return {f"{owner}.{member}" for owner, members in entries for member in members.split(", ")}


@pytest.mark.parametrize(
    "example",
    [
        b
        for page in (
            "guide/python.md",
            "guide/extending.md",
            "guide/own-algorithm.md",
            "guide/agents.md",
            "guide/batched.md",
        )
        for b in blocks(page, "python")
    ],
    ids=len,
)
def test_a_python_example_runs_as_a_script(example, monkeypatch):
    monkeypatch.setenv("PYTHONPATH", str(ROOT))
    Path("example.py").write_text(example)
    done = subprocess.run([sys.executable, "example.py"], capture_output=True, text=True, check=False)
    assert done.returncode == 0, done.stderr


def test_the_environment_example_trains():
    Path("my_envs.py").write_text(blocks("guide/environments.md", "python")[0])
    Path("mine.yaml").write_text(blocks("guide/environments.md", "yaml")[0])
    assert "finished: 4,096 env steps" in command("launch", "mine.yaml").stdout


def test_the_schema_and_the_tables_of_settings_are_todays_and_explain_every_key():
    for path, text in generate.generated().items():
        assert path.read_text() == text, f"run `make docs` for {path.name}"
        assert not re.search(r"^\| `[\w.]+` \|[^|]*\|  \|$", text, re.MULTILINE), path.name
    assert {page.stem for page in (ROOT / "docs/algorithms").iterdir()} == {"index", *registry.ALGORITHMS}


def test_the_schema_takes_what_the_loader_takes():
    validator = jsonschema.Draft7Validator(schema.schema())
    for path in SHIPPED.glob("*.yaml"):
        validator.validate(yaml_text.read(path, path.name)[0])
        validator.validate(load_config(path).config.resolved())
    least = {"env": {"id": "x"}, "policy": {"algorithm": "dqn"}}
    assert validator.is_valid(least | {"stop": {"env_steps": "100_000"}, "replay": None})
    for agents in (["a", "b"], {"a": None, "b": {"mask": True}}):
        assert validator.is_valid(least | {"env": {"external": {"agents": agents}}})
    for wrong in (
        {"sed": 1},
        {"policy": {"algorithm": "dqn", "epochs": 1}},
        {"replay": {"alpha": 2}},
        {"cluster": {"mode": "x"}},
    ):
        assert not validator.is_valid(least | wrong)


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_somewhere(page):
    prose = re.sub(r"(`+).*?\1", "", page.read_text(), flags=re.DOTALL)
    for target, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", prose):
        path = page.parent / target if target else page
        assert path.exists(), target
        if anchor and not anchor.startswith("repertory."):  # the site's build checks the API's anchors
            headings = re.findall(r"^#+ (.*)", path.read_text(), re.MULTILINE)
            assert anchor in [
                re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings
            ]


def test_the_site_builds_strictly_with_the_whole_api_and_fetches_nothing(tmp_path):
    site = tmp_path / "site"
    build = [sys.executable, "-m", "mkdocs", "build", "--strict", "--site-dir", site]
    done = subprocess.run(build, cwd=ROOT, capture_output=True, text=True, check=False)
    assert done.returncode == 0, done.stderr

    anchors = set(re.findall(r'<h\d id="(repertory\.[\w.]+)"', (site / "reference/api.html").read_text()))
    assert PUBLIC_NAMES - anchors == set()
    assert listed_members() - anchors == set()  # mkdocstrings skips a member that does not exist
    assert "<math" in (site / "algorithms/ppo.html").read_text()
    for page in site.rglob("*.html"):
        assert not re.search(r'(src|<link [^>]*href)="(https?:)?//', page.read_text()), page.name
