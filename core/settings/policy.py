"""The keys under `policy` that every algorithm has."""

import typing
from typing import Annotated, Any, ClassVar, Literal, Self

from pydantic import AfterValidator, Field, PlainSerializer, field_serializer

from repertory.core.settings.schedule import Schedule
from repertory.core.settings.types import (
    UNSET,
    Arguments,
    Auto,
    Count,
    Flag,
    Fraction,
    NonNegative,
    Patterns,
    Positive,
    Reference,
    Section,
    Whole,
)
from repertory.core.user_code import name_of

REVISIONS = (2, 1)  # of the default network, newest first
OPTIMIZERS = ("adam", "adamw", "rmsprop", "sgd")


def _check_conv_layer(layer: list[int]) -> list[int]:
    if 0 in layer[:3]:
        raise ValueError("should have at least 1 for its channels, kernel and stride")
    return layer


def _check_optimizer(value: Any) -> Any:
    if isinstance(value, str) and value.lower() in OPTIMIZERS:
        return value.lower()
    if not (callable(value) or (isinstance(value, str) and ":" in value)):
        raise ValueError(f"should be {', '.join(OPTIMIZERS)} or module:callable")
    return value


_ConvLayer = Annotated[list[Whole], Field(min_length=3, max_length=4), AfterValidator(_check_conv_layer)]


class ModelSettings(Section):
    """The `policy.model` section describes the network, or names a user's own module."""

    hidden: list[Count] | None = None
    """Each output of the network has its own MLP, whose hidden layers have these widths. The default is
    `[64, 64]`, or `[]` if the observation is a single image. For SAC, TD3, BC and IQL it is `[256, 256]`."""
    activation: Literal["relu", "tanh", "elu", "gelu", "silu", "identity"] | None = None
    """The MLPs use this activation function: `relu`, `tanh`, `elu`, `gelu`, `silu` or `identity`. The default
    is `tanh` for PPO, APPO, IMPALA and A3C, and `relu` for the other algorithms."""
    layer_norm: Flag = False
    """If true, each hidden layer of the MLPs has a layer normalisation before its activation."""
    conv: list[_ConvLayer] | None = None
    """Each image passes through these convolutions, given as `[[channels, kernel, stride, padding], ...]`
    with the padding optional. `[]` flattens images instead. The default is the Nature CNN for an image of
    at least 36 pixels a side, and two padded 3x3 layers of 32 channels for a smaller one."""
    conv_features: Count | None = None
    """The linear layer after the convolutions has this width. The default is 512, or 128 for an image of
    under 36 pixels a side, such as a game's board."""
    recurrent: Literal["lstm", "gru"] | None = None
    """This puts a recurrent cell, `lstm` or `gru`, between the encoder and the MLPs."""
    memory: Count = 64
    """The recurrent cell has this many units."""
    encoder: Reference | None = None
    """This `module:callable`, or registered name, builds a PyTorch module of yours that replaces the
    default encoder."""
    factory: Reference | None = None
    """This `module:callable`, or registered name, builds a PyTorch module of yours that replaces the whole
    network."""
    kwargs: Arguments = UNSET
    """These keyword arguments are passed to your `encoder` or `factory`."""
    revision: Literal[1, 2] | Auto = "auto"
    """This is the revision of the default network's architecture, 1 or 2. `auto` is the newest, unless the
    run starts from saved weights of an earlier one."""

    @property
    def custom(self) -> bool:
        """Whether a user's module replaces the encoder or the whole network."""
        return self.encoder is not None or self.factory is not None


class PolicySettings(Section):
    """The keys of a config's `policy` section that every algorithm has.

    An algorithm names its settings class in its `Settings` attribute, and finds the validated values in
    `self.settings`. This is a pydantic model, so a subclass adds a key by declaring a field, and changes a
    default by declaring that field again:

    ```python
    class MySettings(PolicySettings):
        batch_size: int = 256
        bonus: float = 0.1  # `policy.bonus` in a config
    ```

    An unknown key is refused, and an instance cannot be changed.
    """

    live_keys: ClassVar[tuple[str, ...]] = ()
    """The keys, besides those that take a schedule, which `Run.set` may change. The algorithm must read
    each from `self.settings` whenever it uses it."""

    algorithm: Any
    """This algorithm trains the policy. It is `dqn`, `ppo`, `appo`, `impala`, `a3c`, `sac`, `td3`, `bc`,
    `iql`, `vdn` or `qmix`, or your own as `module:Class` or a registered name."""
    model: ModelSettings = UNSET
    """This section describes the network."""
    gamma: Fraction = 0.99
    """Future rewards are discounted by this factor for each of the agent's own steps."""
    lr: Schedule = Field(default=1e-3)  # type: ignore[assignment]
    """This is the optimizer's learning rate. It may be a schedule."""
    optimizer: Annotated[Any, AfterValidator(_check_optimizer), PlainSerializer(name_of)] = "adam"
    """This optimizer takes the gradient steps. It is `adam`, `adamw`, `rmsprop` or `sgd`, or a
    `module:callable` that takes the parameters and `lr`, and returns a PyTorch optimizer."""
    optimizer_kwargs: Arguments = UNSET
    """These keyword arguments are passed to the optimizer, such as `{momentum: 0.9}`."""
    batch_size: Count = 64
    """Each update trains on this many steps, counted over all learners."""
    weight_decay: NonNegative = 0
    """This is the coefficient of an L2 penalty on the weights, as in `torch.optim.Adam`. With `adamw`, the
    weights decay at this rate instead."""
    max_grad_norm: Positive | None = 10
    """A gradient with a larger norm than this is scaled down to it. `null` turns the clipping off."""
    adam_eps: Positive = 1e-8
    """This is the epsilon of Adam, AdamW and RMSprop, which is added to the denominator of a step."""
    normalize_observations: Flag = False
    """If true, the floats of an observation, other than images, are standardised by their running mean and
    variance. Those are taken over all collectors, and saved with the policy."""
    reward_clip: Positive | Auto | None = "auto"
    """Rewards are clipped to plus or minus this value for learning, but never for scores. `null` turns the
    clipping off. `auto` is 1 for Atari, and otherwise `null`."""
    on_episode: Reference | None = None
    """This `module:function` is called with each finished episode before it is stored. It can add columns
    or change the rewards."""
    keep_info: dict[str, list[Count]] = UNSET
    """These entries of the environment's `info` are stored with each step. Give each name with its shape,
    as in `{lives: []}` for a single number."""
    keep_outputs: Patterns = Field(default_factory=list)
    """The outputs of the acting network that have these names are stored with each step."""

    def at_revision(self, revision: int) -> Self:
        """Returns a copy of these settings with `model.revision` set.

        Args:
            revision: The revision of the default network, 1 or 2.
        """
        model = self.model.model_copy(update={"revision": revision})
        return self.model_copy(update={"model": model})

    @classmethod
    def scheduled_keys(cls) -> list[str]:
        """Returns the keys that take a schedule."""
        return [
            name
            for name, field in cls.model_fields.items()
            if any(
                isinstance(option, type) and issubclass(option, Schedule)
                for option in (field.annotation, *typing.get_args(field.annotation))
            )
        ]

    def replay_defaults(self) -> dict[str, Any]:
        """Returns this algorithm's own defaults for the `replay` section.

        Override it if the usual defaults do not suit your algorithm. What a config gives still wins, and
        these defaults are not used with `replay.sampler: fifo`.

        Returns:
            Values by key of `replay`, such as `{"sampler": "uniform"}`. It is empty by default.
        """
        return {}

    @field_serializer("algorithm")
    def _algorithm_name(self, value: Any) -> str:
        return name_of(value)


class TeamSettings(PolicySettings):
    """The settings of an algorithm whose steps are joint: each has all the policy's agents in one episode."""

    team_reward: Literal["mean", "sum"] = "mean"
    """The team's reward is the `mean` or the `sum` of the rewards of the agents that acted. The mean suits
    an environment that gives every living agent the whole team's reward."""
