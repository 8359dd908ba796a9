"""A name that was free in a release keeps the meaning that a program gave it."""

import repertory
from repertory.actors import parts
from repertory.core import registry
from repertory.core.config.named_code import named_modules

SHORT = {
    "env": {"id": "CartPole-v1"},
    "cluster": {"mode": "serial"},
    "replay": {"warmup": 64},
    "stop": {"updates": 1},
}


def test_a_users_algorithm_keeps_its_name_and_its_key(monkeypatch):
    widths = set()

    class Mine(parts.DQN):
        class Settings(parts.DQN.Settings):
            quantiles: int = 7

        def loss(self, model, batch):
            widths.add(model.heads["q"][-1].out_features)
            return super().loss(model, batch)

    monkeypatch.setitem(registry.NAMES, "algorithm", {})
    repertory.register("algorithm", "iql", Mine)
    repertory.train(SHORT | {"policy": {"algorithm": "iql"}, "learner": {"native": False}}, quiet=True)
    assert widths == {2}


def test_a_users_key_named_source_may_still_name_code():
    assert named_modules({"policy": {"source": "mine:part"}, "data": {"source": "a:b"}}) == ["mine:part"]
