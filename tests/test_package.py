"""`import repertory` is the whole public API, whatever a user's own modules are called."""

import functools
import inspect
import json
import os
import pydoc
import re
import subprocess
import sys
import typing
from pathlib import Path

import pytest

import repertory
from tests.support.launch import QUICK, ROOT

COMMON_NAMES = ("actors", "configs", "core", "native")
VERBS = ("launch", "attach", "status", "stop", "evaluate", "report", "export", "catalog")
# The tests have the checkout on their path, where `core` is ours. A user's program does not.
AS_INSTALLED = {name: value for name, value in os.environ.items() if name != "PYTHONPATH"}


def python(*arguments, cwd=None):
    words = [sys.executable, "-W", "error::DeprecationWarning:__main__", *map(str, arguments)]
    done = subprocess.run(
        words, cwd=cwd, env=AS_INSTALLED, capture_output=True, text=True, timeout=150, check=False
    )
    assert (done.returncode, done.stderr) == (0, ""), done.stdout
    return done.stdout


def test_dir_and_help_show_the_public_names_and_no_others():
    assert dir(repertory) == sorted(repertory.__all__)
    shown = pydoc.plain(pydoc.render_doc(repertory))
    documented = set(re.findall(r"(?m)^    (?:class )?([A-Za-z]\w*)\(", shown))
    assert documented == set(repertory.__all__) - {"client", "native", "parts"}
    with pytest.raises(AttributeError, match="no attribute 'trian'"):
        repertory.trian  # noqa: B018


def public_objects():
    for module in (repertory, repertory.parts):
        for name in module.__all__:
            yield name, getattr(module, name)
    for owner in (repertory.Run, repertory.Policy, repertory.parts.Learning):
        for name, member in vars(owner).items():
            if not name.startswith("_"):
                yield f"{owner.__name__}.{name}", member


def test_every_public_name_has_a_docstring_that_names_its_arguments():
    faults = []
    for name, thing in public_objects():
        text = thing.__doc__ or ""  # its own, not one that it inherits
        if not text.partition("\n")[0].endswith("."):
            faults.append(f"{name} has no first line that is a sentence")
        if thing is repertory.Run:
            text, thing = f"{text}{thing.__init__.__doc__}", thing.__init__
        if inspect.isfunction(thing):
            arguments = inspect.signature(thing).parameters.keys() - {"self"}
            faults += [
                f"{name} does not describe {each}"
                for each in arguments
                if not re.search(f"[ *]{each}: ", text)
            ]
    assert not faults


def test_importing_it_imports_nothing_heavy():
    loaded = python("-c", "import repertory, sys; print(*sys.modules)").split()
    assert not {"numpy", "torch", "zmq", "pydantic", *COMMON_NAMES} & set(loaded)


def test_a_launcher_imports_neither_gymnasium_nor_pytorch_and_still_collects_garbage():
    program = (
        "import gc, sys; from repertory.actors.commands.launch import main; main(['ppo.yaml', '--check']);"
        "print(gc.isenabled(), {'gymnasium', 'torch'} & sys.modules.keys())"
    )
    assert python("-c", program).endswith("True set()\n")


@pytest.mark.parametrize("folder", [None, ROOT], ids=["elsewhere", "in the checkout"])
def test_the_released_spellings_are_the_same_objects(folder):
    script = """
import actors, actors.parts, native.returns, repertory
from native import STEP, TERMINATED, TRUNCATED, returns
from native.sumtree import SumTree

assert len(actors.__all__) == 10 and len(actors.parts.__all__) == 12
assert all(getattr(actors, name) is getattr(repertory, name) for name in actors.__all__)
assert all(getattr(actors.parts, name) is getattr(repertory.parts, name) for name in actors.parts.__all__)
assert returns is native.returns is repertory.native.returns and SumTree is repertory.native.sumtree.SumTree
assert (STEP, TERMINATED, TRUNCATED) == (0, 1, 2)
"""
    python("-c", script, cwd=folder)


@pytest.mark.parametrize("verb", VERBS)
def test_each_command_has_its_released_spelling(verb):
    assert python("-m", f"actors.{verb}", "--help").startswith(f"usage: python -m actors.{verb} ")


def test_the_package_runs_as_a_module():
    assert python("-m", "repertory", "stop", "--help").startswith("usage: repertory stop ")
    assert python("-m", "actors", "--help") == python("-m", "repertory", "--help")


def write_project(folder):
    """Each part of the run comes from a module of the user's that is named as one of our folders is."""
    (folder / "core/algorithms").mkdir(parents=True)
    sources = {
        "core/__init__.py": "import gymnasium\ndef make(): return gymnasium.make('CartPole-v1')",
        "core/algorithms/__init__.py": "",
        "core/algorithms/ppo.py": "import repertory\nclass PPO(repertory.parts.PPO):\n"
        "    class Settings(repertory.parts.PPO.Settings): mine: int = 7",
        "actors.py": "from core.algorithms.ppo import PPO",
        "native.py": "import repertory\ndef hook(learning): repertory.log_scalar('hooked', 1)",
        "configs.py": "def wrap(env): return env",
    }
    for name, source in sources.items():
        (folder / name).write_text(source)
    return QUICK | {
        "env": {"factory": "core:make", "wrappers": ["configs:wrap"]},
        "learner": {"hooks": [{"call": "native:hook", "when": "after_update"}]},
        "cluster": {"mode": "processes"},
        "run_dir": "run",
    }


@pytest.mark.parametrize(
    ("folder", "command", "algorithm"),
    [
        (".", ["repertory", "launch"], "core.algorithms.ppo:PPO"),  # theirs, though ours was once named so
        ("project", ["actors.launch"], "actors:PPO"),
    ],
)
def test_a_config_names_the_users_own_core_native_actors_and_configs(folder, command, algorithm):
    config = write_project(Path(folder))
    Path(folder, "mine.yaml").write_text(json.dumps(config))
    python("-m", *command, Path(folder, "mine.yaml"), f"policy.algorithm={algorithm}")
    assert "mine: 7" in Path("run/config.yaml").read_text()
    assert "user/hooked" in Path("run/metrics.jsonl").read_text()
    assert "mean return" in python("-m", "repertory", "evaluate", "run", "--episodes", 1)


def test_modules_of_those_names_are_never_imported_and_released_names_still_resolve():
    for name in COMMON_NAMES:
        Path(f"{name}.py").write_text("raise SystemExit('imported')")
    script = """
import repertory
settings = {"env.player": "core.envs.shipped.meadow:Guided", "stop.updates": 1, "evaluator.episodes": 1}
result = repertory.train("hierarchy.yaml", settings | {"policy.algorithm": "actors.parts:PPO"}, quiet=True)
print(result.status, result.restarts)
"""
    assert python("-c", script) == "finished 0\n"


@pytest.mark.parametrize("where", ["subclass", "mixin", "instance"])
@pytest.mark.parametrize(
    ("algorithm", "spelling"),
    [("PPO", "values_and_log_probs"), ("PPO", "appraise"), ("A3C", "compute_gradient"), ("A3C", "digest")],
)
def test_a_method_with_two_names_is_overridden_by_either(train, algorithm, spelling, where):
    base = getattr(repertory.parts, algorithm)
    calls = []

    def counted(self, *arguments, **options):
        calls.append(spelling)
        return getattr(base, spelling)(self, *arguments, **options)

    def patch_instance(self, *arguments):
        base.__init__(self, *arguments)
        setattr(self, spelling, functools.partial(counted, self))

    bases, members = {
        "subclass": ((base,), {spelling: counted}),
        "mixin": ((type("Mixin", (), {spelling: counted}), base), {}),
        "instance": ((base,), {"__init__": patch_instance}),
    }[where]
    sizes = {"policy.rollout_steps": 16, "policy.batch_size": 16} if algorithm == "PPO" else {}
    settings = {"collector.envs": 1, "collector.fragment": 16, "stop.env_steps": 32}
    train("Trace", settings | sizes, type("Counting", bases, members))
    assert len(calls) == 2


def test_a_subclass_may_be_generic_and_pass_on_the_released_arguments(train):
    class Typed(repertory.parts.DQN, typing.Generic[typing.AnyStr]):
        def trainer(self, backend, seeds, team=None):
            return super().trainer(backend=backend, seeds=seeds, team=team)

    class Special(Typed[str]):
        pass

    assert train("Trace", {"stop.env_steps": 32}, Special).status == "finished"
