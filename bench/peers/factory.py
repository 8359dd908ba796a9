"""Sample Factory's synchronous PPO, on two workers, which beat its serial mode."""

import tempfile
from typing import Any

from sample_factory.algo.runners.runner import AlgoObserver
from sample_factory.train import make_runner
from sf_examples.train_gym_env import parse_custom_args, register_custom_components

from bench.timing import Rate, answer

FLAGS = """
    --env=CartPole-v1 --device=cpu --async_rl=False --use_rnn=False --recurrence=1 --rollout=128
    --batch_size=256 --num_batches_per_epoch=8 --num_epochs=4 --encoder_mlp_layers 64 64 --nonlinearity=tanh
    --actor_critic_share_weights=False --normalize_input=False --normalize_returns=False
    --num_workers=2 --num_envs_per_worker=8
    --worker_num_splits=1 --decorrelate_envs_on_one_worker=False --train_for_env_steps=81920
"""


def ppo(seed: int) -> float:
    rate = Rate(8192)

    class Marks(AlgoObserver):  # type: ignore[misc]
        def on_training_step(self, runner: Any, iteration: int) -> None:
            rate.mark(runner.env_steps[0])

    register_custom_components()
    with tempfile.TemporaryDirectory() as folder:
        flags = [*FLAGS.split(), f"--seed={seed}", f"--train_dir={folder}"]
        _, runner = make_runner(parse_custom_args(flags))
        runner.register_observer(Marks())
        runner.init()
        runner.run()
    return rate.value


if __name__ == "__main__":
    answer({"ppo": ppo})
