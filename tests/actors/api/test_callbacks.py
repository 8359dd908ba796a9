"""Callbacks run in the caller's thread, hear of everything, and may change or stop the run."""

import json
import os
import signal
import threading
import time
from pathlib import Path

import numpy as np
import pytest

import repertory
from repertory.actors.run_directory.directory import RunDirectory
from repertory.core.checkpoints import file_format
from tests.support.levels import CONFIG


def test_callbacks_get_every_row_score_and_checkpoint_in_order(mode):
    events = []

    def watch(event):
        assert threading.current_thread() is threading.main_thread()
        assert event.kind != "checkpoint" or event.path.exists()
        events.append(event)

    settings = {"stop.env_steps": 640, "cluster.mode": mode, "checkpoint": {"every_steps": 200, "keep": 99}}
    result = repertory.train(CONFIG, settings, callbacks=[watch], quiet=True)
    rows = [json.loads(line) for line in Path("run/metrics.jsonl").read_text().splitlines()]
    assert [event.metrics for event in events if event.kind in ("metrics", "evaluation")] == rows
    assert all((event.kind == "evaluation") == ("evaluator/score" in event.metrics) for event in events)
    saved = {event.path for event in events if event.kind == "checkpoint"}
    assert saved == set(Path.cwd().glob("run/checkpoints/*")) - {Path.cwd() / "run/checkpoints/latest"}
    assert [event.kind for event in events].index("end") == len(events) - 1
    assert (events[-1].env_steps, events[-1].metrics["status"]) == (result.env_steps, "finished")


def test_a_callback_changes_the_run_and_then_stops_it(mode):
    def steer(event):
        if event.kind == "evaluation" and not calls:
            event.run.set({"policy.lr": 0})
            event.run.call_envs("set_level", 7)
            calls.append(event.run.save("frozen"))
            assert event.run.evaluate(1)["lengths"] == [4]
        elif event.metrics.get("collector/info/level") == 7:
            event.run.stop()

    calls = []
    settings = {"cluster.mode": mode, "metrics.every_seconds": 0.1}
    assert repertory.train(CONFIG, settings, callbacks=steer, quiet=True).status == "stopped"
    frozen, last = (file_format.read(Path(path)) for path in ("frozen", "run/checkpoints/latest"))
    assert last.updates > frozen.updates
    np.testing.assert_equal(last.policies["default"].weights, frozen.policies["default"].weights)


def test_a_checkpoint_that_a_callback_asks_for_does_not_call_it_again():
    def score(event):
        if event.kind == "checkpoint":
            scores.append(event.run.evaluate(1)["mean_return"])
            assert len(scores) < 9

    scores = []
    repertory.train(CONFIG, {"stop.env_steps": 64}, callbacks=[score], quiet=True)
    assert len(scores) == 3  # the first checkpoint, `best`, and the last


def test_one_that_raises_stops_the_run_with_a_checkpoint(mode):
    def fail(event):
        kinds.append(event.kind)
        if event.kind == "evaluation":
            raise KeyError("mine")

    kinds = []
    with pytest.raises(KeyError, match="mine"):
        repertory.train(CONFIG, {"cluster.mode": mode}, callbacks=[fail], quiet=True)
    status = RunDirectory("run").read_status()
    assert status["status"] == "stopped" and kinds.index("evaluation") == len(kinds) - 1
    assert file_format.read(Path("run/checkpoints/latest")).updates == status["updates"] > 0


def test_a_slow_one_does_not_stall_supervision_and_ctrl_c_saves():
    def dawdle(event):
        if event.kind != "evaluation" or restarts:
            return
        (collector,) = (each for each in directory.read_status()["actors"] if each["role"] == "collector")
        os.kill(collector["pid"], signal.SIGKILL)
        deadline = time.monotonic() + 60
        while not directory.read_status()["restarts"]:
            assert time.monotonic() < deadline
            time.sleep(0.05)
        restarts.append(1)
        signal.raise_signal(signal.SIGINT)

    directory, restarts = RunDirectory("run"), []
    with pytest.raises(KeyboardInterrupt):
        repertory.train(
            CONFIG, {"cluster.mode": "processes", "supervision.max_restarts": 1}, callbacks=[dawdle]
        )
    assert restarts and directory.read_status()["status"] == "stopped"


def test_a_serial_run_repeats_to_the_bit_whatever_its_callbacks_draw_or_take():
    def final_weights(name, pause):
        def steer(event):
            np.random.seed(len(name))
            time.sleep(pause)
            if event.kind == "evaluation":
                event.run.set({"policy.lr": 1 / event.env_steps})

        repertory.train(CONFIG, {"run_dir": name, "stop.env_steps": 400}, callbacks=[steer], quiet=True)
        return file_format.read(Path(name, "checkpoints/latest")).policies["default"].weights

    np.testing.assert_equal(final_weights("quick", 0), final_weights("slower", 0.02))
    assert RunDirectory("quick").read_config()["policy"]["lr"] < 1 / 200
