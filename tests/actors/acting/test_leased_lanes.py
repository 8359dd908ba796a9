"""The rows that clients' calls become, written out by hand."""

import numpy as np
import pytest

from repertory.actors.acting.external.leased_lanes import LeasedLanes
from repertory.actors.acting.joint_steps import JointSteps
from repertory.actors.serving.calls import CallReader
from repertory.actors.serving.encodings import JSON
from repertory.core.config.load import load_config
from repertory.core.data import columns
from repertory.core.data.policy_spaces import CENTRAL
from repertory.core.envs.agent_mapping import map_agents
from repertory.core.envs.external import declared_info
from repertory.core.playing.opponents import NOBODY
from repertory.native import CUT, STEP, TERMINATED, TRUNCATED
from repertory.native.steps.recorder import Recorder


def rows_of(calls, **policy):
    """Each call is its kind, its fields and perhaps False, if it is not logged. Agents act out what they see."""
    spaces = {
        "observation_space": {"type": "Discrete", "n": 99},
        "action_space": {"type": "Discrete", "n": 99},
    }
    external = spaces | {"agents": ["a", "b"], "state_size": 1}
    config = load_config({"env": {"external": external}, "policy": policy}).config
    mapping = map_agents(config, declared_info(config.env.external))
    leased, reader = LeasedLanes(mapping, 1), CallReader(mapping.by_agent, by_agent=True, state_size=1)
    (lanes,), (owners,) = leased.lanes.values(), leased.owners.values()
    choice, logged = {"action": np.zeros(2, np.int64)}, np.zeros(2, np.bool_)
    team = JointSteps(lanes, choice, logged, config.policy) if lanes.spaces.team else None
    shown = team or lanes
    recorder = Recorder(
        shown.observation,
        shown.final,
        team.choice if team else choice,
        shown.reward,
        shown.end,
        team.acting if team else logged,
        64,
    )

    lease = leased.lease()
    for kind, fields, *is_logged in calls:
        leased.clear()
        if kind == "lose":
            leased.lose(lease)
        else:
            call = reader.read(kind, {"episode": "e", "sequence": 1} | fields, JSON)
            lease.earn(call.rewards)
            leased.write(lease, call, logged=not is_logged)
        leased.complete()
        logged[:] = lanes.acting & (owners == NOBODY)
        if team:
            team.update()
        recorder.record(0)
        choice["action"][lanes.acting] = lanes.observation["observation"][lanes.acting]

    kept = shown.observation | (team.choice if team else choice) | {"reward": shown.reward}
    out = {name: np.zeros((64, *column.shape[1:]), column.dtype) for name, column in kept.items()}
    out |= {"mark": np.zeros(64, np.int8), "lane": np.zeros(64, np.int64), "version": np.zeros(64, np.int64)}
    out = columns.first(out, recorder.flush(out))
    steps = out["mark"] == STEP
    assert (out["action"][steps] == out["observation"][steps]).all() or team
    return out, list(
        zip(out["observation"].tolist(), (out["reward"] * steps).tolist(), out["mark"].tolist(), strict=True)
    )


def test_agents_take_turns_leave_early_and_get_all_their_rewards():
    calls = [
        ("act", {"observation": {"a": 1}, "reward": {"a": 100}}),  # It has done nothing to earn that.
        ("act", {"observation": {"b": 11}, "reward": {"a": 1}}),
        ("act", {"observation": {"a": 2}, "reward": {"a": 2, "b": 10}}),
        ("act", {"observation": {"a": 3, "b": 12}, "reward": {"a": 4, "b": 20}, "ended": {"a": "truncated"}}),
        ("act", {"observation": {"a": 4}, "reward": {"b": 5}}),  # It comes back.
        ("end", {"observation": {"a": 5}, "reward": {"a": 8, "b": 40}}),
    ]
    assert rows_of(calls, algorithm="dqn")[1] == [
        (1, 3, STEP), (2, 4, STEP), (3, 0, TRUNCATED), (4, 8, STEP), (5, 0, TERMINATED),
        (11, 30, STEP), (12, 45, STEP), (12, 0, TERMINATED),
    ]  # fmt: skip


@pytest.mark.parametrize("last", [("lose", {}), ("end", {"reward": {"a": 2}, "truncated": True})])
def test_a_step_whose_outcome_is_unknown_is_left_out(last):
    calls = [("act", {"observation": {"a": 1}}), ("act", {"observation": {"a": 2}, "reward": {"a": 1}}), last]
    assert rows_of(calls, algorithm="dqn")[1] == [(1, 1, STEP), (2, 0, TRUNCATED)]


def test_no_step_spans_a_gap_in_the_log():
    calls = [
        ("act", {"observation": {"a": time}, "reward": {"a": time}}, *[False] * (time in (3, 4)))
        for time in range(1, 7)
    ]
    assert rows_of(calls, algorithm="dqn")[1] == [(1, 2, STEP), (2, 0, TRUNCATED), (5, 6, STEP), (6, 0, CUT)]


def test_a_team_has_joint_steps_with_the_state():
    calls = [
        ("act", {"observation": {"a": 1, "b": 11}, "state": [7]}),
        ("act", {"observation": {"a": 2, "b": 12}, "reward": {"a": 1, "b": 2}, "state": [8]}),
        (
            "end",
            {"observation": {"a": 3, "b": 13}, "reward": {"a": 4, "b": 8}, "state": [9], "truncated": True},
        ),
    ]
    out, rows = rows_of(calls, algorithm="qmix", team_reward="sum")
    assert rows == [([1, 11], 3, STEP), ([2, 12], 12, STEP), ([3, 13], 0, TRUNCATED)]
    assert out[CENTRAL].ravel().tolist() == [7, 8, 9] and out["action"][:2].tolist() == [[1, 11], [2, 12]]
