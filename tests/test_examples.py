"""Every program in examples/ runs as a script, and reaches the result that it asserts."""

import ast
import importlib.util
import os
import subprocess
import sys
from pathlib import Path

import pytest

import repertory

ROOT = Path(__file__).parents[1]
EXAMPLES = ROOT / "examples"
PROGRAMS = sorted(EXAMPLES.glob("*.py"))


def imported_modules(path):
    """The dotted names of the modules that a file imports."""
    nodes = list(ast.walk(ast.parse(path.read_text())))
    plain = {alias.name for node in nodes if isinstance(node, ast.Import) for alias in node.names}
    return plain | {node.module for node in nodes if isinstance(node, ast.ImportFrom)}


@pytest.mark.parametrize("program", PROGRAMS, ids=lambda path: path.stem)
def test_an_example_reaches_its_result(program):
    if program.stem in ("deploy_policy", "simpy_workshop"):
        pytest.importorskip("onnxruntime" if program.stem == "deploy_policy" else "simpy")
    if program.stem == "compiled_environment" and not importlib.util.find_spec("numba"):
        pytest.skip("it needs Numba")
    if program.stem == "scheduling" and not importlib.util.find_spec("mlflow"):
        pytest.skip("it needs MLflow")
    environment = os.environ | {"PYTHONPATH": str(ROOT), "PYTHONOPTIMIZE": ""}  # so that it asserts
    done = subprocess.run(
        [sys.executable, program], env=environment, capture_output=True, text=True, timeout=240, check=False
    )
    assert done.returncode == 0, done.stdout + done.stderr
    assert "warning" not in (done.stdout + done.stderr).lower()
    assert list(
        Path("runs").glob(f"*/checkpoints/{'latest' if program.stem == 'logged_decisions' else 'best'}")
    )


@pytest.mark.parametrize("program", PROGRAMS, ids=lambda path: path.stem)
def test_an_example_is_listed_says_how_to_run_it_and_asserts_its_result(program):
    module = ast.parse(program.read_text())
    (main,) = (node for node in module.body if getattr(node, "name", None) == "main")
    assert f"]({program.name})" in (EXAMPLES / "README.md").read_text()
    assert f"python examples/{program.name}" in ast.get_docstring(module)
    assert isinstance(main.body[-1], ast.Assert)


@pytest.mark.parametrize("program", PROGRAMS, ids=lambda path: path.stem)
def test_an_example_uses_only_the_public_api(program):
    packages = {"repertory", "actors", "core", "native", "configs"}
    ours = {name for name in imported_modules(program) if name.partition(".")[0] in packages}
    assert ours <= {"repertory", "repertory.client", "repertory.parts", "repertory.native"}
    for node in ast.walk(ast.parse(program.read_text())):
        if isinstance(node, ast.Attribute) and getattr(node.value, "id", None) == "repertory":
            assert node.attr in dir(repertory)


def test_the_policy_server_needs_only_onnxruntime_and_numpy():
    modules = imported_modules(EXAMPLES / "serving" / "policy_server.py")
    assert modules - sys.stdlib_module_names == {"numpy", "onnxruntime"}
