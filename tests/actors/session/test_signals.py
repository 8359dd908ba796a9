"""A signal ends a command that waits without limit, at whatever moment it comes."""

import contextlib
import io
import signal
from pathlib import Path

import pytest
import zmq

from repertory.actors.commands import attach, tune
from repertory.actors.remote.key import Key
from repertory.core.config import yaml_text
from tests.support.launch import QUICK, ROOT
from tests.support.levels import CONFIG
from tests.support.network import free_address

pytestmark = [
    pytest.mark.timeout(60),
    pytest.mark.filterwarnings("ignore::pytest.PytestUnraisableExceptionWarning"),
]


class Cue(io.StringIO):
    """A standard output that calls `act` when `text` is printed, which fixes the moment of a signal."""

    def __init__(self, text, act):
        super().__init__()
        self._text, self._act = text, act

    def write(self, text):
        if self._text in text:
            self._act()
        return super().write(text)


class SignalInFinalizer:
    """Python drops an exception that is raised in a finalizer, as a signal's handler may do at any time."""

    def __del__(self):
        signal.raise_signal(signal.SIGTERM)


def test_a_host_is_interrupted_between_one_run_and_the_wait_for_the_next(launch, tmp_path):
    address, key = free_address(), tmp_path / "lasting.key"
    Key.new().write(key)
    head = {"cluster": {"listen": address, "key": key}, "collector.count": 0, "evaluator.episodes": 0}
    run = launch({"policy": QUICK["policy"], "collector.inference": "collector", "stop.env_steps": 16} | head)
    with contextlib.redirect_stdout(Cue("the run has ended", lambda: signal.raise_signal(signal.SIGINT))):
        assert attach.main([address, "--key", str(key), "--collectors", "1", "--wait"]) == 130
    assert run.wait()["env_steps"] == 16


def test_a_waiting_host_ends_on_a_signal_that_came_during_a_finalizer():
    with contextlib.redirect_stdout(Cue("waiting", SignalInFinalizer)):
        assert attach.main([free_address(), "--key", "not-yet.key", "--wait"]) == 143


def test_a_search_ends_on_a_signal_that_came_during_a_finalizer(monkeypatch):
    pytest.importorskip("optuna")
    monkeypatch.setenv("PYTHONPATH", str(ROOT))
    Path("task.yaml").write_text(yaml_text.dump(CONFIG | {"run_dir": "search", "stop": {"env_steps": 128}}))
    with contextlib.redirect_stdout(Cue("at a time", SignalInFinalizer)):
        status = tune.main(["task.yaml", "--space", "env.kwargs.level=1,2", "--trials", "1", "--seeds", "0"])
    assert status == 143 and not Path("search/best.yaml").exists()


@pytest.mark.parametrize("method", ["_add_socket", "destroy"])
def test_a_signal_leaves_no_socket_half_made_or_half_closed(monkeypatch, method):
    """ZeroMQ would wait for such a socket for ever, and the process would not exit."""
    contexts, original = [], getattr(zmq.Context, method)

    def interrupted(context, *arguments, **keywords):
        contexts.append(context)
        signal.raise_signal(signal.SIGTERM)
        return original(context, *arguments, **keywords)

    monkeypatch.setattr(zmq.Context, method, interrupted)
    monkeypatch.setattr("repertory.actors.remote.host.lookout._OFFER_SECONDS", 0.01)
    Key.new().write(Path("cluster.key"))
    assert attach.main([free_address(), "--key", "cluster.key", "--wait"]) == 143
    assert contexts and all(context.closed for context in contexts)
