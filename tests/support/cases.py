"""The runs that are held to the textbook. Between them, they move every setting of every algorithm."""

from dataclasses import dataclass, field

from torch import nn

from tests.support.levels import halving


@dataclass(frozen=True)
class Case:
    name: str  # its algorithm, a dash, and what it is about
    policy: dict
    actions: str = "discrete"  # a key of `recording.ACTIONS`
    replay: dict = field(default_factory=dict)
    masked: bool = False
    shape: tuple[int, ...] = (3,)
    steps: int = 72
    backends: tuple[bool, ...] = (True, False)  # as `learner.native`

    @property
    def algorithm(self):
        return self.name.partition("-")[0]


def encoder(space, width=3):
    return nn.Sequential(nn.Linear(space.shape[0], width), nn.Softplus())


class Shared(nn.Module):
    """A whole model, whose outputs share a layer."""

    def __init__(self, space, outputs):
        super().__init__()
        self.body = nn.Linear(space.shape[0], 5)
        self.ends = nn.ModuleDict({name: nn.Linear(5, width) for name, width in outputs.items()})

    def forward(self, observation):
        return {name: end(self.body(observation).sin()) for name, end in self.ends.items()}


def on_episode(episode):
    return {"reward": episode["info['first']"]}


def explore(outputs, explorer):
    """DQN's worst action, or SAC's means within its bounds."""
    return outputs["q"].argmin(1) if "q" in outputs else outputs["policy"][:, :2].clip(-1, 1)


SMALL = {"model": {"hidden": [7]}}
# Adam hides the size of a gradient, unless its epsilon is large.
BRISK = SMALL | {"lr": 0.05, "adam_eps": 0.01}
FALLING = {"start": 0.06, "end": 0.01, "steps": 60}
DECAYING = {"schedule": "exponential", "start": 0.08, "end": 0.02, "steps": 5, "unit": "updates"}
SHARED = {"gamma": 0.8, "lr": DECAYING, "weight_decay": 0.02, "max_grad_norm": 0.3, "adam_eps": 0.003, "reward_clip": 1.5, "model": {"hidden": [6, 5], "activation": "identity"}}  # fmt: skip
NORMALIZED = {"normalize_observations": True}
CONV = {"model": {"conv": [[3, 3, 2, 1], [2, 2, 1]], "conv_features": 6, "hidden": [4], "activation": "elu"}}
ENCODER = {"model": {"encoder": encoder, "kwargs": {"width": 4}, "hidden": [4], "activation": "gelu", "layer_norm": True}, "optimizer": "adamw", "optimizer_kwargs": {"betas": [0.7, 0.9]}, "weight_decay": 0.3}  # fmt: skip
FACTORY = {"model": {"factory": Shared}, "optimizer": "rmsprop", "lr": 0.003}
LSTM = {"model": {"recurrent": "lstm", "memory": 3, "hidden": [5]}, "unroll_len": 4}
GRU = {"model": {"recurrent": "gru", "memory": 3, "hidden": [5], "activation": "silu"}, "unroll_len": 4}
OLD = {
    "model": {"revision": 1, "hidden": [4]},
    "optimizer": "sgd",
    "lr": 0.02,
}  # which flattens a stack of images
SHAPES = {"conv": (2, 5, 5), "revision": (1, 2, 3, 3)}

DQN = {"batch_size": 8, "target_every": 4}
SAC = {"batch_size": 8, "tau": 0.3}
PPO = {"rollout_steps": 24, "batch_size": 12, "epochs": 2}
APPO = {"rollout_steps": 16, "batch_size": 8, "epochs": 2}
IMPALA = {"batch_size": 8}
PRIORITIZED = {"sampler": "prioritized", "alpha": 0.9, "beta": {"start": 0.5, "end": 1, "steps": 100}}
CRITIC = {"value_weight": 0.8, "entropy": 0.1}
SCALED = {"log_std": -2, "scale_actions": True}
VTRACE = {"rho_max": 1.1, "c_max": 0.9}


def _models(algorithm, policy, actions="discrete", traced=("conv", "encoder", "revision", "factory")):
    """The other kinds of model, but for recurrent ones. Those that are not `traced` run only in PyTorch."""
    kinds = {"conv": CONV, "encoder": ENCODER, "revision": OLD, "factory": FACTORY}
    return [
        Case(f"{algorithm}-{kind}", BRISK | policy | model, actions, shape=SHAPES.get(kind, (3,)), steps=48, backends=(True, False)[kind not in traced :])
        for kind, model in kinds.items()
    ]  # fmt: skip


UPDATES = [
    Case("dqn-defaults", SMALL),
    Case("dqn-shared", DQN | SHARED | NORMALIZED | {"n_step": 2, "huber": 0.4}, replay=PRIORITIZED),
    Case("dqn-dueling", DQN | BRISK | {"dueling": True, "lr": FALLING, "huber": 2.5, "n_step": 5}, "branched", masked=True),
    Case("dqn-single", DQN | BRISK | {"double": False, "n_step": 1, "model": {"hidden": [5], "activation": "tanh"}}, replay={"sampler": "uniform"}, masked=True),
    Case("dqn-lstm", DQN | BRISK | LSTM | {"burn_in": 2, "n_step": 2, "dueling": True, "lr": 0.15, "target_every": 7}, replay=PRIORITIZED, masked=True),
    Case("dqn-gru", DQN | BRISK | GRU | {"burn_in": 0, "double": False, "unroll_len": 2}),
    Case("dqn-quantiles", DQN | BRISK | {"quantiles": 3, "huber": 0.5, "dueling": True}, "branched", PRIORITIZED, masked=True),
    Case("dqn-quantiles-gru", DQN | BRISK | GRU | {"quantiles": 4, "burn_in": 1}),
    Case("dqn-quantiles-factory", DQN | BRISK | FACTORY | {"quantiles": 2}, backends=(False,)),
    *_models("dqn", DQN),
    Case("vdn-shared", DQN | SHARED | NORMALIZED | {"n_step": 2, "huber": 0.4, "team_reward": "sum"}, "branched", PRIORITIZED, masked=True),
    Case("vdn-lstm", DQN | BRISK | LSTM | {"burn_in": 2, "dueling": True, "double": False}, masked=True),
    *_models("vdn", DQN, traced=["encoder"]),
    Case("qmix-shared", DQN | SHARED | {"critic": "team", "mixer_width": 3, "hyper_width": 4, "team_reward": "sum"}, masked=True),
    Case("qmix-gru", DQN | BRISK | GRU | {"burn_in": 1, "n_step": 2, "lr": 0.01}, replay=PRIORITIZED, masked=True),
    Case("sac-defaults", SMALL | {"batch_size": 8}, "bounded"),
    Case("sac-shared", SAC | SHARED | NORMALIZED | {"n_step": 3, "temperature": 0.4, "target_entropy": 1.5}, "bounded", PRIORITIZED),
    Case("sac-delayed", SAC | BRISK | {"policy_delay": 2, "actor_lr": FALLING, "temperature_lr": 0.1}, "bounded"),
    Case("sac-single", SAC | BRISK | {"critics": 1, "temperature": 0.2, "tune_temperature": False}, "bounded"),
    Case("sac-choices", SAC | BRISK | {"n_step": 2}, "branched", PRIORITIZED, masked=True),
    Case("sac-hybrid", SAC | BRISK, "hybrid"),
    Case("sac-lstm", SAC | BRISK | LSTM | {"burn_in": 2, "n_step": 2}, "bounded", PRIORITIZED),
    Case("sac-gru", SAC | BRISK | GRU | {"burn_in": 1}, masked=True),
    *_models("sac", SAC, "bounded"),
    Case("td3-defaults", SMALL | {"batch_size": 8}, "bounded"),
    Case("td3-shared", SAC | SHARED | NORMALIZED | {"n_step": 3, "target_noise": 0.9, "target_noise_clip": 0.8}, "bounded", PRIORITIZED),
    Case("td3-gru", SAC | BRISK | GRU | {"burn_in": 2, "critics": 1, "policy_delay": 3, "actor_lr": FALLING}, "bounded"),
    *_models("td3", SAC, "bounded", traced=[]),
    Case("iql-defaults", SMALL | {"batch_size": 8}, "bounded"),
    Case("iql-shared", SAC | SHARED | NORMALIZED | {"n_step": 2, "expectile": 0.9, "beta": 5, "max_weight": 2}, "hybrid"),
    Case("iql-gru", SAC | BRISK | GRU | {"burn_in": 2, "critics": 1, "actor_lr": FALLING}, "branched", masked=True),
    *_models("iql", SAC, "bounded", traced=[]),
    Case("bc-shared", {"batch_size": 8} | NORMALIZED | {key: value for key, value in SHARED.items() if key not in ("gamma", "reward_clip")}, "hybrid"),
    Case("bc-ppo", BRISK | {"batch_size": 8, "like": "ppo", "scale_actions": True}, "bounded"),
    Case("bc-lstm", BRISK | LSTM | {"batch_size": 8, "burn_in": 2, "like": "ppo"}, "branched", masked=True),
    *_models("bc", {"batch_size": 8, "like": "ppo"}, "bounded", traced=[]),
    Case("ppo-defaults", SMALL | {"rollout_steps": 24, "batch_size": 24}, steps=48),
    Case("ppo-shared", PPO | SHARED | NORMALIZED | CRITIC | {"normalize_rewards": False, "gae_lambda": 0.6, "batch_size": 10}, "branched", masked=True),
    Case("ppo-clipped", PPO | BRISK | SCALED | {"clip": {"start": 0.3, "end": 0.05, "steps": 80}, "value_clip": 0.05, "lr": 0.01, "entropy": {"start": 0.5, "end": 0, "steps": 80}}, "wide"),
    Case("ppo-lagging", PPO | BRISK | {"lag": 1, "normalize_advantage": False, "max_grad_norm": None, "log_std": 0.5, "entropy": 0.05, "lr": 0.02}, "hybrid"),
    Case("ppo-central", PPO | BRISK | {"critic": "state", "epochs": 5, "target_kl": 0.02, "lr": 0.02}),
    Case("ppo-lstm", PPO | BRISK | LSTM | NORMALIZED),
    *_models("ppo", PPO),
    Case("appo-defaults", SMALL | {"rollout_steps": 16, "batch_size": 16, "lr": 0.02}, steps=64),
    Case("appo-shared", APPO | SHARED | NORMALIZED | CRITIC | VTRACE | {"normalize_rewards": True, "gae_lambda": 0.6, "lag": 1}, "branched", masked=True, steps=64),
    Case("appo-central", APPO | BRISK | SCALED | {"critic": "team", "clip": 0.1, "value_clip": 0.05, "normalize_advantage": False, "lr": 0.01}, "wide", steps=64),
    Case("appo-gru", APPO | BRISK | GRU | {"epochs": 3, "target_kl": 0.01}, steps=64),
    *_models("appo", APPO),
    Case("impala-defaults", SMALL | IMPALA),
    Case("impala-shared", IMPALA | SHARED | NORMALIZED | CRITIC | VTRACE | {"vtrace_lambda": 0.7, "lag": 2}, "branched", masked=True),
    Case("impala-central", IMPALA | BRISK | SCALED | {"critic": "state", "normalize_advantage": True, "normalize_rewards": False, "lr": 0.01}, "hybrid"),
    Case("impala-lstm", IMPALA | BRISK | LSTM | {"lag": 0, "unroll_len": 2}),
    Case("impala-gru", IMPALA | BRISK | GRU | {"lr": 0.2}),
    *_models("impala", IMPALA),
    Case("a3c-defaults", SMALL),
    Case("a3c-shared", SHARED | CRITIC | {"gae_lambda": 0.7}, "branched", masked=True),
    Case("a3c-central", BRISK | SCALED | {"critic": "team", "lr": 0.01}, "hybrid"),
    *_models("a3c", {}),
]  # fmt: skip

# These settings act in the collector. With no learning, the network that acted is the initial one.
STILL = SMALL | {"lr": 0}
EPSILONS = [
    Case("dqn-epsilon-default", STILL, steps=8),
    Case("dqn-epsilon-constant", STILL | {"epsilon": 0.3}, steps=8),
    Case("dqn-epsilon-linear", STILL | {"epsilon": {"start": 0.8, "end": 0.2, "steps": 1000}}, steps=8),
    Case("dqn-epsilon-exponential", STILL | {"epsilon": {"schedule": "exponential", "steps": 50, "unit": "updates"}}, steps=8),
    Case("dqn-epsilon-piecewise", STILL | {"epsilon": {"points": [[0, 0.8], [500, 0.6]], "warmup": 100}}, steps=8),
    Case("dqn-epsilon-function", STILL | {"epsilon": {"function": halving}}, steps=8),
    Case("dqn-epsilon-apex", STILL | {"epsilon": {"schedule": "per_collector", "base": 0.7, "spread": 3}}, steps=8),
]  # fmt: skip
EPSILON_CLOCKS = [  # from always to never, once 24 steps have been taken, or 3 updates made
    Case("dqn-clock-steps", STILL | DQN | {"epsilon": {"start": 1, "end": 0, "steps": 24}}),
    Case("dqn-clock-updates", STILL | DQN | {"epsilon": {"start": 1, "end": 0, "steps": 3, "unit": "updates"}}),
]  # fmt: skip
RANDOM_STEPS = Case("sac-random-steps", STILL | SAC | {"random_steps": 50}, "bounded", steps=8)
TD3_NOISE = Case("td3-noise", STILL | SAC | {"random_steps": 50, "action_noise": {"start": 0.4, "end": 0, "steps": 100}}, "bounded", steps=8)  # fmt: skip
OWN_EXPLORING = [
    Case("dqn-explore", STILL | {"explore": explore}, steps=16),
    Case("sac-explore", STILL | {"explore": explore, "random_steps": 0}, "bounded", steps=16),
]
KEPT = STILL | {"on_episode": on_episode, "keep_info": {"first": []}}
EPISODES = [
    Case("dqn-episodes", KEPT | {"keep_outputs": ["q"], "n_step": 1}, steps=48),
    Case("sac-episodes", KEPT | {"keep_outputs": ["policy"], "batch_size": 8}, "bounded", steps=48),
    Case("ppo-episodes", KEPT | PPO | {"keep_outputs": ["policy"]}, steps=48),
    Case("appo-episodes", KEPT | APPO | {"keep_outputs": ["policy"]}, steps=48),
    Case("impala-episodes", KEPT | IMPALA | {"keep_outputs": ["policy"]}, steps=48),
    Case("a3c-episodes", KEPT | {"keep_outputs": ["policy"]}, steps=24),
]
ALL = [*UPDATES, *EPSILONS, *EPSILON_CLOCKS, RANDOM_STEPS, TD3_NOISE, *OWN_EXPLORING, *EPISODES]

# What an algorithm has no use for, with a value that it must refuse.
REFUSED = {
    ("vdn", "quantiles"): 3,
    ("qmix", "quantiles"): 3,
    ("a3c", "model.recurrent"): "gru",
    ("a3c", "normalize_observations"): True,
}
# And what the plan only warns of: the width of a refused cell, a batch of gradients, and a clone's rewards.
UNUSED = {*REFUSED, ("a3c", "model.memory"), ("a3c", "batch_size"), ("bc", "gamma"), ("bc", "reward_clip")}
# The starts of the keys that an algorithm reads only in code that the cases of DQN, SAC or VDN cover.
_COLLECTING = ("epsilon", "explore", "on_episode", "keep_")
INHERITED = dict.fromkeys(("td3", "bc", "iql", "vdn"), _COLLECTING) | {
    "qmix": (*_COLLECTING, "model.", "optimizer", "normalize_", "double", "dueling", "huber")
}
