import contextlib
import gc
import itertools
import os
import signal
import subprocess
import sys

import hypothesis
import pytest

import repertory
from repertory.native.machine import runner
from tests.support.launch import Launch, overrides
from tests.support.network import Network

pytest_plugins = ["tests.support.skips"]

hypothesis.settings.register_profile(
    "seeded", derandomize=True, max_examples=60, deadline=None, database=None
)
hypothesis.settings.load_profile("seeded")


def pytest_configure():
    """Spares the cores needless work, in the workers and in all that they start."""
    # Otherwise each launch reads every installed package's metadata, to find that none is a plug-in.
    os.environ.setdefault("PYDANTIC_DISABLE_PLUGINS", "__all__")
    # Otherwise idle threads spin.
    os.environ.setdefault("OPENBLAS_NUM_THREADS", "1")
    os.environ.setdefault("OMP_WAIT_POLICY", "passive")


def pytest_collection_finish():
    """Spares the garbage collector the libraries and the tests themselves, which took a seventh of the time."""
    gc.freeze()
    gc.set_threshold(20_000)


@pytest.fixture(autouse=True, scope="session")
def _own_cache(tmp_path_factory):
    """The tests start with no programs cached, and share those that they make."""
    base = tmp_path_factory.getbasetemp()
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv(
            "XDG_CACHE_HOME", str((base.parent if "PYTEST_XDIST_WORKER" in os.environ else base) / "cache")
        )
        yield


@pytest.fixture(autouse=True, scope="session")
def _offline_trackers():
    """W&B and MLflow reach no server, whatever this machine's own settings say."""
    offline = {"WANDB_MODE": "offline", "WANDB_ERROR_REPORTING": "false", "MLFLOW_DISABLE_TELEMETRY": "true"}
    with pytest.MonkeyPatch.context() as patch:
        for name in [name for name in os.environ if name.startswith(("WANDB_", "MLFLOW_"))]:
            patch.delenv(name)
        for name, value in (offline | {"DO_NOT_TRACK": "true"}).items():
            patch.setenv(name, value)
        yield


@pytest.fixture(autouse=True, scope="session")
def _interruptible():
    """A shell script starts a background job with SIGINT ignored, but some tests press Ctrl-C."""
    signal.signal(signal.SIGINT, signal.default_int_handler)


@pytest.fixture(autouse=True)
def _own_directory(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "path", list(sys.path))


@pytest.fixture
def one_thread():
    """On tensors this small, PyTorch's threads only wait for one another."""
    import torch

    before = torch.get_num_threads()
    torch.set_num_threads(1)
    yield
    torch.set_num_threads(before)


@pytest.fixture(params=runner.instruction_sets())
def instruction_set(request):
    runner.use_instruction_set(request.param)
    yield
    runner.use_instruction_set(runner.instruction_sets()[-1])


@pytest.fixture(params=["serial", "processes"])
def mode(request):
    return request.param


@pytest.fixture
def train(tmp_path):
    """Trains on an environment of `tests.support.envs`, with no evaluator unless one is asked for."""
    numbers = itertools.count()

    def run(env, settings, algorithm="dqn", mode="serial", **kwargs):
        config = {
            "run_dir": tmp_path / f"run{next(numbers)}",
            "env": {"factory": f"tests.support.envs:{env}", "kwargs": kwargs},
            "policy": {"algorithm": algorithm},
            "evaluator": {"episodes": 0},
            "supervision": {"max_restarts": 0},
            "cluster": {"mode": mode},
        }
        return repertory.train(config, settings, quiet=True)

    return run


@pytest.fixture
def closing():
    """Closes what it is given when the test ends."""
    with contextlib.ExitStack() as stack:
        yield lambda thing: stack.enter_context(contextlib.closing(thing))


@pytest.fixture
def network(closing):
    try:
        return closing(Network())
    except (OSError, subprocess.CalledProcessError):
        pytest.skip("network namespaces cannot be made here")


@pytest.fixture
def launch(tmp_path):
    """Starts `python -m actors.launch`, by default on a slow endless DQN run."""
    launches = []

    def start(settings=None, config=None, *, resume=None, name="run", **options):
        if resume:
            launches.append(Launch(resume, "--resume", resume, *overrides(settings or {}), **options))
            return launches[-1]
        if config is None:
            config = tmp_path / "endless.yaml"
            config.write_text(
                "env: {factory: 'tests.support.envs:Trace', kwargs: {pause: 0.0002}}\n"
                "policy: {algorithm: dqn}\n"
                "collector: {envs: 2, fragment: 8, inference: learner}\n"
                "replay: {warmup: 100}\n"
                "evaluator: {episodes: 2, every_steps: 500}\n"
            )
        launches.append(Launch(tmp_path / name, config, *overrides(settings or {}), **options))
        return launches[-1]

    yield start
    for each in launches:
        each.close()
