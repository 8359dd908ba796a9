"""Every interface for several agents gives the same exact steps; and the league's and the games' arithmetic."""

import itertools

import numpy as np
import pytest
from gymnasium.spaces import MultiDiscrete

from repertory.core.config.load import load_config
from repertory.core.data import columns, fragments
from repertory.core.data.policy_spaces import CENTRAL, Spaces
from repertory.core.data.spaces import Space
from repertory.core.envs.agent_mapping import map_agents
from repertory.core.envs.build import build, probe
from repertory.core.envs.factory import EnvFactory
from repertory.core.envs.shipped import berth, kuhn
from repertory.core.errors import ConfigError
from repertory.core.playing.league import League, elo, nash
from repertory.core.seeds import Seeds
from repertory.native import STEP, TERMINATED, TRUNCATED
from repertory.native.steps.recorder import Recorder
from tests.support.games import NUMBER


def mapped(env, settings=None):
    source = {"id": env} if "/" in env else {"factory": f"tests.support.games:{env}"}
    config = load_config({"env": source, "policy": {"algorithm": "ppo"}}, settings).config
    return config, map_agents(config, probe(config.env, Seeds(0)))


def record(env, moves, settings=None, role="collector"):
    """Each agent's rows, from fragments of 4 ticks, without the rows that only mark a fragment's edge."""
    config, agent_mapping = mapped(env, settings)
    envs, logs, rows = build(EnvFactory(config.env, role, Seeds(0)), agent_mapping), {}, {}
    envs.reset()
    for policy, lanes in envs.lanes.items():
        logs[policy] = Recorder(lanes.observation, lanes.final, {}, lanes.reward, lanes.end, lanes.acting, 99)
        logs[policy].record(0)
    steps = 0
    for tick, move in enumerate(moves, 1):
        steps += envs.step(
            {p: np.full((own.count, *own.actions.field.shape), move) for p, own in envs.lanes.items()}
        )
        for policy, log in logs.items():
            log.record(0)
            if tick % 4 == 0 or tick == len(moves):
                out = columns.allocate(
                    fragments.fragment_fields(fragments.step_fields(agent_mapping.spaces[policy].seen, {})),
                    99,
                )
                for row in range(log.flush(out)):
                    if out["mark"][row] in (STEP, TERMINATED, TRUNCATED):
                        agent = agent_mapping.agents[policy][out["lane"][row]]
                        rows.setdefault(agent, []).append({name: column[row] for name, column in out.items()})
    return rows, list(envs.finished), steps


def column(rows, name):
    return np.array([row[name] for row in rows]).squeeze().tolist()


STYLES = ["Lives", "ArrayLives", "ParallelLives"]


@pytest.mark.parametrize("env", STYLES)
def test_agents_that_die_and_join_have_one_last_step_each(env):
    policies = {"early": {"agents": ["a", "b"]}, "late": {"agents": "c"}}
    rows, finished, steps = record(env, [0] * 18, {"policies": policies, "env.sides": [["a", "c"], ["b"]]})
    for agent, times, ending in (
        ("a", range(5), TERMINATED),
        ("b", range(10), TRUNCATED),
        ("c", range(5, 10), TRUNCATED),
    ):
        assert column(rows[agent], "observation") == 2 * list(times)
        assert column(rows[agent], "mark") == 2 * ([STEP] * (len(times) - 1) + [ending])
        assert [row["reward"] for row in rows[agent] if row["mark"] == STEP] == 2 * list(times[1:])
    measures = {"return/early": 27.5, "return/late": 30, "side/0": 20, "side/1": 45, "info/time": 9}
    assert finished == [(0, pytest.approx(85 / 3), 9, measures)] * 2 and steps == 18


@pytest.mark.parametrize("env", STYLES)
def test_a_centralised_critic_sees_the_state_or_the_team_up_to_the_last_step(env):
    rows, _, _ = record(env, [0] * 9, {"policy.critic": "state"})
    assert column(rows["b"], CENTRAL) == list(range(100, 110)) and column(rows["a"], CENTRAL) == list(
        range(100, 105)
    )
    rows, _, _ = record(env, [0] * 9, {"policy.critic": "team"})
    assert column(rows["b"], CENTRAL) == [[t * (t < 4), t, t * (t >= 5)] for t in range(10)]
    rows, _, _ = record(env, [0] * 9, {"policy.critic": "team", "env.sides": [["a"], ["b", "c"]]})
    assert column(rows["a"], CENTRAL) == [[t, 0, 0] for t in range(5)]


def test_in_turns_the_losers_last_step_takes_the_loss_and_is_terminal():
    rows, finished, steps = record("classic/tictactoe-v3", [0, 3, 1, 4, 8, 5])
    for agent, reward in (("player_1", -1), ("player_2", 1)):
        assert column(rows[agent], "mark") == [STEP, STEP, STEP, TERMINATED]
        assert column(rows[agent], "reward")[:3] == [0, 0, reward]
    assert column(rows["player_1"], "observation['action_mask']")[1] == [0, 1, 1, 0, 1, 1, 1, 1, 1]
    assert finished == [(0, 0, 6, {"side/0": -1, "side/1": 1})] and steps == 6


@pytest.mark.parametrize(("role", "shift"), [("collector", 50), ("evaluator", 0)])
def test_a_players_agents_share_a_seat_keep_state_and_know_if_they_are_training(role, shift):
    policies = {name: {"agents": f"*{name}"} for name in ("tens", "ones", "right")}
    settings = {"env.player": "tests.support.games:left_pair", "policies": policies}
    rows, finished, steps = record("Duel", [2] * 6, settings, role)
    for agent in ("left/tens", "left/ones"):
        assert column(rows[agent], "observation") == list(range(shift, shift + 7))
        assert column(rows[agent], "reward")[:6] == [0, 0, 0, 0, 0, 1]  # 22 beats 2
    assert (finished[0][3]["side/0"], finished[0][3]["return/right"], steps) == (1, -1, 6)


def test_an_upper_agent_acts_every_k_steps_and_the_lower_one_on_its_goal():
    policies = {name: {"agents": name} for name in ("guide", "walker")}
    settings = {"env.player": "core.envs.shipped.meadow:Guided", "policies": policies}
    rows, finished, steps = record(
        "repertory/Meadow-v0", [0] * 40, settings
    )  # the goal is (-2, -2); it stays put
    assert column(rows["guide"], "mark") == [STEP] * 8 + [TRUNCATED]
    assert column(rows["walker"], "observation") == [[-1, -1]] * 33
    assert finished[0][1:3] == (0, 32) and steps == 32


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"policies": {"red": {"agents": "red_*"}}}, "no policy matches the agents blue"),
        ({}, "agents red_0 and blue have different spaces"),
        (
            {"policies": {"all": {"agents": "*", "independent": True}, "idle": {"agents": "x"}}},
            "policy idle gets no agent",
        ),
        (
            {"policy_map": "tests.support.games:by_colour", "policies": {"red": {}}},
            "gives blue to 'blue', not one of red",
        ),
        (
            {"policies.all": {"agents": "*", "independent": True}, "env.sides": ["red_0", "blue"]},
            "put red_1 on exactly one",
        ),
        ({"policies.all": {"agents": "*", "independent": True, "critic": "state"}}, "has no state"),
    ],
)
def test_an_agent_mapping_that_does_not_work_names_the_agents(settings, message):
    with pytest.raises(ConfigError, match=message):
        mapped("Signals", settings)


def test_kuhns_exploitability_is_exact():
    def table(*bets):
        return lambda _, seen: bets[seen]

    uniform, third = table(*[0.5] * 12), 1 / 3
    equilibrium = table(0, 0, 0, third, 0, 1, 0, third, 1, 0, third, 1)
    assert kuhn.exploitability([(1, uniform)]) == pytest.approx(11 / 24)
    assert kuhn.best_response_value([(1, equilibrium)], 0) == pytest.approx(-1 / 18)
    assert kuhn.exploitability([(1, equilibrium)]) == pytest.approx(0, abs=1e-12)
    # Drawn for a whole hand, so one who has passed will fold: that is not the mean of the two tables.
    always, never = table(*[1] * 12), table(*[0] * 12)
    assert kuhn.best_response_value([(0.5, always), (0.5, never)], 1) == pytest.approx((1 / 3 + 1) / 2)


def test_kuhn_pays_by_its_rules():
    env, paid = kuhn.Kuhn(), {}
    for seed, moves in itertools.product(range(30), ("pp", "bb", "bp", "pbp", "pbb")):
        seen, _ = env.reset(seed=seed)
        for move in moves:
            seen, rewards, ended, _, _ = env.step(dict.fromkeys(seen, "pb".index(move)))
        assert ended["__all__"] and sum(rewards.values()) == 0
        paid.setdefault(moves, set()).add(rewards["player_0"])
    assert paid == {"pp": {1, -1}, "bb": {2, -2}, "bp": {1}, "pbp": {-1}, "pbb": {2, -2}}


@pytest.mark.parametrize("vessels", [10, 200])
def test_every_berth_plan_is_feasible_and_the_return_is_its_cost(vessels):
    env, rng, total = berth.Berth(vessels), np.random.default_rng(0), 0
    seen, _ = env.reset(seed=1)
    for _ in range(3):
        seen, rewards, over, _, info = env.step(rng.uniform(-1, 1, (vessels, 3)))
        total += rewards.mean()
        for plan in (env.plan, env.baseline):
            edges = [(plan.position, env.length), (plan.start, env.stay)]
            clash = np.logical_and(
                *((a[:, None] < a + size - 1e-9) & (a < (a + size)[:, None] - 1e-9) for a, size in edges)
            )
            assert clash.sum() == vessels and (plan.start >= env.arrival).all()
            assert plan.position.min() >= 0 and (plan.position + env.length).max() <= berth.QUAY + 1e-9
    assert over and seen.shape == (vessels, 17) and total == pytest.approx(-info["cost"] / 1e4)
    assert (np.diff(env.baseline.start) >= 0).all() and info["saving"] < 0
    assert env.picture().count("<rect") == vessels + 2


def test_a_vessel_pays_for_an_idle_berth_only_past_the_wait_that_it_would_have_had():
    env = berth.Berth(50)
    env.reset(seed=1)
    actions = np.zeros((50, 3))
    env.step(actions)
    before = env.plan
    actions[:, 1] = (before.start - env.arrival) / 24 * 0.999
    env.step(actions)
    assert (env.plan.start == before.start).all() and not env.plan.costs["idle"].any()
    assert env.plan.costs["emissions"].sum() < before.costs["emissions"].sum()
    actions[0, 1] = 0.5
    env.step(actions)
    assert env.plan.costs["idle"][0] == pytest.approx(12 * 3000)


def test_the_meta_solver_and_elo():
    weighted = np.array([[0, -1, 2, 1], [1, 0, -1, 1], [-2, 1, 0, 1], [-1, -1, -1, 0]])
    np.testing.assert_allclose(nash(weighted), [0.25, 0.5, 0.25, 0], atol=1e-3)
    assert elo(np.array([1000.0]), np.array([10 / 11]), 10**9) == pytest.approx(1400, abs=0.1)


@pytest.mark.parametrize(
    ("rule", "shares", "kept"),
    [("latest", [0, 0, 1], [1, 2]), ("uniform", [1 / 3] * 3, [1, 2]), ("prioritized", [0.8, 0, 0.2], [1, 2]), ("psro", [1 / 3] * 3, None)],
)  # fmt: skip
def test_each_rule_shares_out_the_opponents(rule, shares, kept):
    league = League.founded({}, 0)
    for payoff in ([1], [-1, 1]):  # rock, paper, scissors
        league = league.joined(league.candidate({}, 0), payoff, [(p + 1) / 2 for p in payoff], 10).shared(
            rule
        )
    assert [member.share for member in league.members] == pytest.approx(shares, abs=2e-3)
    smaller = league.with_room(3, rule)
    assert len(smaller.payoff) == 2 and [m.number for m in smaller.members] == (
        kept or [m.number for m in smaller.members]
    )
    assert smaller.candidate({}, 0).slot not in [member.slot for member in smaller.members]


def test_an_episode_ends_when_its_agents_have_ended_in_different_ways():
    rows, finished, _ = record("Uneven", [0] * 4)
    assert column(rows["dies"], "mark") == [STEP, TERMINATED] * 2
    assert column(rows["lasts"], "mark") == [STEP, STEP, TRUNCATED] * 2 and len(finished) == 2


@pytest.mark.parametrize("masked", ["first", "second"])
def test_a_mask_is_found_whichever_agent_gives_one(masked):
    settings = {"env.kwargs.masked": masked, "policies.all": {"agents": "*", "independent": True}}
    spaces = mapped("Relay", settings)[1].by_agent
    assert [agent for agent in spaces if spaces[agent].mask] == [masked]


def test_a_player_is_asked_for_rewards_that_the_environment_leaves_out():
    settings = {"env.player": "tests.support.games:Paid", "policies.all": {"agents": "*"}}
    rows, finished, _ = record("Uneven", [0] * 2, settings)
    assert column(rows["lasts/hand"], "reward")[:2] == [1, 1] and finished[0][1] == 0


def test_other_numbers_of_choices_are_another_space():
    five, three = (Spaces(Space.of(NUMBER, ""), Space.of(MultiDiscrete([n, n]), "")) for n in (5, 3))
    assert "[3 3]" in three.difference(five) and five.difference(five) is None
