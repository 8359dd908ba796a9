"""Rejax's PPO on gymnax's CartPole. The whole run is one compiled call, whose compiling is not timed."""

import time
from typing import Any

import jax
import rejax
from rejax.evaluate import evaluate

from bench.scored import EPISODES, TRAININGS
from bench.timing import Scored, answer


def ppo(seed: int) -> Scored:
    algorithm = rejax.PPO.create(
        env="CartPole-v1",
        agent_kwargs={"activation": "tanh", "hidden_layer_sizes": (64, 64)},
        num_envs=512,
        num_steps=16,
        num_epochs=4,
        num_minibatches=32,
        learning_rate=3e-4,
        max_grad_norm=0.5,
        ent_coef=0.0,
    )
    rounds = TRAININGS["ppo-batched"].env_steps // 8192

    def train(state: Any) -> Any:
        return jax.lax.fori_loop(0, rounds, lambda _, state: algorithm.train_iteration(state), state)

    state = algorithm.init_state(jax.random.PRNGKey(seed))
    compiled = jax.jit(train).lower(state).compile()
    began = time.perf_counter()
    state = jax.block_until_ready(compiled(state))
    rate = rounds * 8192 / (time.perf_counter() - began)

    def act(observation: Any, _: Any) -> Any:
        logits = algorithm.actor.apply(state.actor_ts.params, observation[None], method="_action_dist").logits
        return logits[0].argmax()

    _, returns = evaluate(act, state.rng, algorithm.env, algorithm.env_params, EPISODES, 500)
    return Scored(rate, float(returns.mean()))


if __name__ == "__main__":
    answer({"ppo-batched": ppo})
