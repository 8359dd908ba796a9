import codecs
import math
from pathlib import Path

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from repertory.core.algorithms.context import Explorer
from repertory.core.config import yaml_text
from repertory.core.config.load import SHIPPED, load_config, parse_overrides
from repertory.core.errors import ConfigError

BASE = "env:\n  id: CartPole-v1\npolicy:\n  algorithm: dqn\n"
UNREADABLE = "an escape that is no character, or a %YAML version other than 1.1 and 1.2"


def load(text, *overrides):
    Path("run.yaml").write_bytes(text if isinstance(text, bytes) else text.encode())
    return load_config("run.yaml", parse_overrides(overrides)).config


def test_numbers_and_flags_are_read_as_meant():
    config = load(
        BASE + "  lr: 1e-4\n  dueling: yes\n  gamma: '0.5'\n  batch_size: 010\n"
        "stop: {env_steps: 1e6, updates: 100_000, seconds: 1.0e2}\nreplay:\n  # capacity: 5\n"
    )
    assert (config.policy.lr.at(0), config.policy.gamma, config.policy.batch_size) == (1e-4, 0.5, 10)
    assert (config.stop.env_steps, config.stop.updates, config.stop.seconds) == (1_000_000, 100_000, 100)
    assert config.policy.dueling is True


def test_an_environments_arguments_follow_yaml_1_2():
    config = load(BASE, "env.kwargs={a: no, b: 1:30, c: 1e-4, d: '7', e: [true, null], on: 2024-01-01}")
    expected = {"a": "no", "b": "1:30", "c": 1e-4, "d": "7", "e": [True, None], "on": "2024-01-01"}
    assert config.env.kwargs == expected


@pytest.mark.parametrize(
    "saved",
    [
        codecs.BOM_UTF8 + BASE.encode(),
        BASE.replace("\n", "\r\n"),
        BASE.replace("\n", "\r"),
        BASE.encode("utf-16"),
        f"# déjà vu\n{BASE}".encode("cp1252"),
        BASE.replace(" ", "\xa0"),
        BASE.replace(": ", ":\t").replace("\n", "\t# why\n\t\n"),
        f"---\n{BASE}...\n",
        BASE.rstrip(),
        '{\n  "env": {"id": "CartPole-v1"},\n  "policy": {"algorithm": "dqn"}\n}',
    ],
)
def test_files_as_people_save_them_read_like_clean_ones(saved):
    assert load(saved) == load(BASE)


@pytest.mark.parametrize(
    ("text", "message"),
    [
        (BASE + "  gama: 0.9\n", "run.yaml:5: policy.gama is not a setting; did you mean policy.gamma?"),
        (BASE + "colector: {}\n", "run.yaml:5: colector is not a setting; did you mean collector?"),
        (BASE + "gamma: 0.9\n", "run.yaml:5: gamma is not a setting; did you mean policy.gamma?"),
        (BASE + "  model:\n    hiden: [3]\n", "run.yaml:6: policy.model.hiden is not a setting; did you mean policy.model.hidden?"),
        (BASE + "  lr: {start: 1, ends: 0, steps: 5}\n", "run.yaml:5: policy.lr.ends is not a setting; did you mean policy.lr.end?"),
        (BASE + "stop.updates: 3\n", "run.yaml:5: stop.updates is not a setting; in a file, nest it: stop: {updates: ...}"),
        (BASE + "  epochs: 3\n", "run.yaml:5: policy.epochs is a setting of ppo and appo, not of dqn"),
        (BASE + "  lr: 1\n  lr: 2\n", "run.yaml:6: policy.lr is given twice, first at run.yaml:5"),
        (BASE + "\tlr: 1\n", "run.yaml:5: YAML allows no tab here; indent with spaces"),
        (BASE + "  gamma: 1.5\n", "run.yaml:5: policy.gamma should be less than or equal to 1, not 1.5"),
        (BASE + "  gamma: 0,99\n", "run.yaml:5: policy.gamma should be a number, not '0,99'"),
        (BASE + "  lr: .nan\n", "run.yaml:5: policy.lr should be a finite number, not nan"),
        (BASE + "  lr: {start: 1, end: 0}\n", "run.yaml:5: policy.lr needs `steps`, since there is no stop.env_steps to take its length from"),
        (BASE + "  epsilon: 2\n", "run.yaml:5: policy.epsilon should stay between 0 and 1, not 2"),
        (BASE + "  batch_size: true\n", "run.yaml:5: policy.batch_size should be a whole number, not True"),
        (BASE + "collector: {count: many}\n", "run.yaml:5: collector.count should be a whole number or 'auto', not 'many'"),
        (BASE + "collector: 3\n", "run.yaml:5: collector should be a section of keys, not 3"),
        (BASE.replace("dqn", "dnq"), "run.yaml:4: policy.algorithm should be dqn, ppo, appo, impala, a3c, sac, td3, bc, iql, vdn, qmix or module:Class, not 'dnq'"),
        (BASE.replace("dqn", "absent:Thing"), "run.yaml:4: policy.algorithm: there is no module 'absent', installed or beside the config"),
        (BASE.replace("algorithm", "algoritm"), "run.yaml:4: policy.algoritm is not a setting; did you mean policy.algorithm?"),
        (BASE.replace("dqn", ""), "run.yaml:3: policy.algorithm is required: dqn, ppo, appo, impala, a3c, sac, td3, bc, iql, vdn, qmix"),
        (BASE.replace("policy", "polcy"), "run.yaml:3: polcy is not a setting; did you mean policy?"),
        (BASE.replace("id: CartPole-v1", "kwargs: {}"), "run.yaml:1: env should have either `id` or `factory`"),
        ("policy: {algorithm: dqn, n_step: 2}", "run.yaml: env is required"),
        (BASE + "seed: &a 1\nrun_dir: *a\n", "run.yaml:6: aliases such as *a are not supported; repeat the value"),
        (BASE + "---\nseed: 1\n", "run.yaml:6: a config is one YAML document, and this starts a second"),
        (BASE.encode() + b"run_dir: caf\xe9\n", "run.yaml:5: this text is not UTF-8; save the file as UTF-8"),
        (BASE + r'run_dir: "\UFFFFFFFF"', f"run.yaml:5: from here on there is {UNREADABLE}"),
        (f"%YAML 1.3\n---\n{BASE}", f"run.yaml:1: from here on there is {UNREADABLE}"),
        ("", "run.yaml: a config is a YAML mapping, with at least `env` and `policy`"),
        ("a: " + "[" * 30_000, "run.yaml:1: a config may nest at most 16 levels"),
        ("#" * 70_000, "run.yaml: a config may hold at most 64 KiB"),
    ],
    ids=lambda value: str(value)[-30:],
)  # fmt: skip
def test_an_error_names_the_file_the_line_the_key_and_the_fix(text, message):
    with pytest.raises(ConfigError) as caught:
        load(text)
    assert str(caught.value) == message


@given(st.text("abn01:-[]{},&*!|>?'\"#%\n\t .\x00é", max_size=30))
def test_any_text_gives_a_config_or_a_config_error(text):
    for candidate in (text, BASE + text, f"{BASE}  model: {text}", f"{BASE}policies: {text}"):
        try:
            assert load(candidate).env.id == "CartPole-v1"
        except ConfigError as error:
            assert str(error).startswith("run.yaml")  # noqa: PT017


def test_overrides_merge_into_sections_and_are_named_in_errors():
    config = load(BASE + "  model: {activation: tanh}\n", "policy.model={hidden: [8]}", "env.factory=a.b:c")
    assert (config.policy.model.activation, config.policy.model.hidden, config.env.id) == ("tanh", [8], None)
    with pytest.raises(
        ConfigError, match="^override: stop.env_step is not a setting; did you mean stop.env_steps"
    ):
        load(BASE, "stop.env_step=5")
    with pytest.raises(ConfigError, match="key.path=value"):
        load(BASE, "seed")


def test_an_argument_that_is_named_like_a_space_is_merged_like_any_other():
    env = {"id": "x", "kwargs": {"search_space": {"type": "grid", "size": 3}}}
    data = {"env": env, "policy": {"algorithm": "ppo"}}
    config = load_config(data, {"env.kwargs.search_space": {"type": "random"}}).config
    assert config.env.kwargs == {"search_space": {"type": "random", "size": 3}}


def test_a_dict_may_hold_tuples_paths_and_numpy_scalars_but_not_itself():
    data = {"env": {"id": "x"}, "policy": {"algorithm": "ppo", "model": {"hidden": (np.int64(4), 4)}}}
    config = load_config(data, {"run_dir": Path("here"), "seed": np.int32(3)}).config
    assert (config.policy.model.hidden, config.run_dir, config.seed) == ([4, 4], "here", 3)
    assert "seed" not in data
    data["stop"] = data
    with pytest.raises(ConfigError, match="nest at most"):
        load_config(data)


MANY = BASE + (
    "  n_step: 2\n  epsilon: {schedule: per_collector}\nstop: {env_steps: 50}\npolicies:\n"
    "  a: {agents: [a*], lr: {start: 1, end: 0}, replay: {sampler: uniform}}\n"
    "  b: {agents: b, algorithm: ppo}\n"
)


@pytest.mark.parametrize("text", [MANY, *(path.read_text() for path in SHIPPED.glob("*.yaml"))], ids=len)
def test_a_resolved_config_loads_back_to_itself(text):
    config = load(text, "env.kwargs={a: '1e3', b: '1_0', c: 1e-7, d: 'no', e: 'a:\\tb'}")
    again = load(yaml_text.dump(config.resolved()))
    assert again.resolved() == config.resolved() and again.env == config.env
    assert {n: p.model_dump() for n, p in again.policies.items()} == {
        n: p.model_dump() for n, p in config.policies.items()
    }


TEXTS = st.text(" a1:#-'\"\\\t\r\n\0\x85\xa0\u2028\ufeff\ufffd\udce9😀", max_size=6)


@given(
    st.dictionaries(TEXTS, TEXTS | TEXTS.map(lambda text: text * 60) | st.floats(allow_nan=False), max_size=4)
)
def test_whatever_is_saved_reads_back_the_same(values):
    Path("run.yaml").write_bytes(yaml_text.dump({"kwargs": values}).encode())
    assert yaml_text.read(Path("run.yaml"), "run.yaml")[0] == {"kwargs": values}


def test_each_policy_inherits_what_its_algorithm_can_use():
    a, b = load(MANY).policies.values()
    assert (a.settings.n_step, a.settings.lr.steps, a.replay.sampler) == (2, 50, "uniform")
    assert (b.agents, b.settings.epochs, b.replay.sampler) == (["b"], 10, "prioritized")


@pytest.mark.parametrize(
    ("epsilon", "expected"),
    [
        ("0.3", [0.3, 0.3, 0.3]),
        ("{start: 1, end: 0.2, steps: 100}", [1, 0.6, 0.2]),
        ("{schedule: exponential, end: 0, steps: 50}", [1, math.exp(-1), math.exp(-4)]),
        ("{schedule: per_collector}", [0.4, 0.4**4.5, 0.4**8]),
    ],
)
def test_epsilon(epsilon, expected):
    schedule = load(f"{BASE}  epsilon: {epsilon}\n").policy.epsilon
    moments = [Explorer(None, env_steps, collector, 3) for collector, env_steps in enumerate([0, 50, 200])]
    assert [schedule.of(moment) for moment in moments] == pytest.approx(expected)
