"""The `collector`, `learner`, `evaluator` and `league` sections of a config."""

import re
from typing import Annotated, Any, Literal

from pydantic import BeforeValidator, Field, PlainSerializer, field_validator

from repertory.core import files
from repertory.core.settings.types import (
    UNSET,
    Arguments,
    Auto,
    Count,
    File,
    Flag,
    Fraction,
    NonNegative,
    Number,
    Patterns,
    Reference,
    Section,
    Text,
    Whole,
    is_reference,
    one_or_many,
)
from repertory.core.user_code import name_of


def _check_policy_name(value: Any) -> Any:
    if not (callable(value) or (isinstance(value, str) and value)):
        raise ValueError("should be random, module:function or a path")
    return value


_PolicyName = Annotated[Any, BeforeValidator(_check_policy_name), PlainSerializer(name_of)]


class CollectorSettings(Section):
    """The `collector` section sets up the processes that step the environments."""

    count: Annotated[Whole, Field(le=1024)] | Auto = 2
    """This many collector processes run on the head. It may be 0 if others attach through `cluster.listen`
    or Ray. `auto` takes the cores that the learner leaves, up to 32, within the affinity, cgroup and
    memory limits. With `env.external` there is one."""
    envs: Annotated[Count, Field(le=65536)] | Auto = "auto"
    """Each collector steps this many environments. `auto` is 8, or 16 if the learner has a GPU. With
    `env.external`, this many episodes may be in progress, and `auto` is 64."""
    fragment: Count | Literal["auto", "episode"] = "auto"
    """A collector sends this many steps of each lane in one message. `episode` sends whole episodes.
    `auto` is 32 with replay, 16 for A3C, and an even share of a round for PPO, APPO and IMPALA."""
    longest_episode: Count = 1000
    """When whole episodes are sent, an episode with more steps than this is sent in parts. Whole episodes
    are sent with `collector.fragment: episode` or `policy.on_episode`."""
    manager: Literal["inline", "subprocess"] = "inline"
    """This says where a collector's environments run. `inline` steps them in the collector's process, and
    `subprocess` gives each one a process of its own."""
    wait_num: Count = 1
    """With `collector.manager: subprocess`, each tick waits until at least this many environments have
    finished their step."""
    timeout: NonNegative = 0.002
    """With `collector.manager: subprocess`, a tick that has `collector.wait_num` steps waits up to this
    many more seconds for the other environments."""
    inference: Literal["auto", "learner", "collector"] = "auto"
    """This says where the network chooses actions. `learner` batches the observations of all collectors on
    the learner's device, and `collector` runs a copy of the network in each collector. `auto` picks
    `collector` for A3C, and for a default MLP that acts natively with up to 200,000 parameters."""
    overlap: Flag | Auto = "auto"
    """If true, a collector steps half of its environments while the other half waits for actions from the
    learner. That needs inference in the learner and an even `collector.envs`. `auto` overlaps when both
    hold and the learner has a GPU."""


class Hook(Section):
    """An entry of `learner.hooks` names a user's function, and says when the learner calls it."""

    call: Reference
    """This names the hook's function, as `module:function`."""
    when: Literal["before_run", "before_update", "after_update", "after_run"] = "after_update"
    """This says when the hook is called: `before_run`, `before_update`, `after_update` or `after_run`."""
    every: Count = 1
    """A hook that runs before or after an update is called once in this many updates."""
    priority: Number = 100
    """Among hooks that are due together, those with a lower priority are called first."""
    kwargs: Arguments = UNSET
    """These keyword arguments are passed to the hook's function."""


class LearnerSettings(Section):
    """The `learner` section says where and how the updates are computed."""

    device: str = "auto"
    """The learner trains on this device: `cpu`, `cuda` or `cuda:N`. `auto` is `cuda` if PyTorch can use a
    GPU, unless `learner.native` is `true` or the network is so small that the native kernels are faster."""
    count: Annotated[Count, Field(le=64)] = 1
    """This many learners on each host share each batch. If there are GPUs, each learner takes one."""
    hosts: Annotated[Count, Field(le=256)] = 1
    """The run trains on this many hosts, counting the head, and starts when all are there. The others join
    with `repertory attach --learner`. Their gradients are not encrypted, so the network must be trusted."""
    min_hosts: Count = 1
    """When hosts are lost, training goes on while at least this many are left, and otherwise waits."""
    interface: Text | None = None
    """With several hosts, the learners here listen for the others only on this network interface, given by
    its name or IP address. By default it is the one over which the head and its hosts reach each other."""
    native: Flag | Auto = "auto"
    """This says whether the native kernels run the network in place of PyTorch. `auto` uses them wherever
    they can, `false` never does, and `true` refuses a run that cannot use them."""
    threads: Annotated[Count, Field(le=1024)] | Auto = "auto"
    """Each learner uses this many threads for its updates on a CPU. `auto` chooses by the size of the
    model and the batch, and by the number of cores."""
    load: File | None = None
    """A new run starts from the weights at this path, which is a checkpoint, a run directory, a PyTorch
    state dict, or a `.zip` that Stable-Baselines3 saved."""
    load_strict: Flag = True
    """If false, weights to load need not fit the whole model. Those whose names and shapes match are taken,
    and a warning names the rest."""
    inference_wait: NonNegative = 0.002
    """With inference in the learner, a batch of observations waits up to this many seconds for a slow
    collector."""
    cuda_graphs: Flag | Auto = "auto"
    """This says whether work on a GPU is captured in CUDA graphs. `auto` captures it wherever a graph is
    known to do the same. `true` captures more, and may silently freeze Python values of your code."""
    bf16: Flag = False
    """If true, the network runs under bfloat16 autocast, in PyTorch."""
    hooks: list[Hook] = Field(default_factory=list)
    """This lists functions of yours that the learner calls before or after the run, or before or after its
    updates."""

    @property
    def in_group(self) -> bool:
        """Whether there are several learners, on one host or on more."""
        return self.count > 1 or self.hosts > 1

    @field_validator("device")
    @classmethod
    def _check_device(cls, value: str) -> str:
        if not re.fullmatch(r"auto|cpu|cuda(:[0-9]+)?", value):
            raise ValueError("should be auto, cpu, cuda or cuda:N")
        return value


class EvaluatorSettings(Section):
    """The `evaluator` section says how the weights are scored during a run, and how often."""

    episodes: Whole = 10
    """Each score is a mean over this many episodes. A value of 0 turns the evaluator off, which is the
    default if there is no environment."""
    every_steps: Count | None = 5000
    """A score is due each time this many env steps have passed, and `null` turns this trigger off. The
    last weights are also scored when a budget ends the run. In an offline run the default is 2,000 times
    `policy.batch_size`."""
    every_updates: Count | None = None
    """A score is due each time this many updates have been made. This adds to the scores that
    `evaluator.every_steps` asks for."""
    envs: Annotated[Count, Field(le=65536)] = 10
    """The evaluator plays on at most this many environments at once."""
    confirm_episodes: Count | None = None
    """A score that reaches `stop.mean_return` is replaced by a score on this many fresh episodes. The last
    weights are also compared with the `best` checkpoint on this many. The default is three times
    `evaluator.episodes`."""
    max_steps: Count = 27_000
    """An evaluation episode that reaches this many steps is cut short, and scored as it stands."""
    metric: Text = "return"
    """This measure is the score, which chooses the `best` checkpoint and is compared with
    `stop.mean_return`. It is `return`, `return/<policy>`, `length`, `win_rate`, `draw_rate`, `loss_rate`
    or `info/<key>`. A minus sign before it negates it, so that less is better."""
    opponents: Patterns = Field(default_factory=list)
    """The score comes from matches against these opponents. Each is `random`, a script as
    `module:function`, or the path of a checkpoint or a run directory. With a league, the default is
    `random`."""
    baselines: Annotated[list[_PolicyName], BeforeValidator(one_or_many)] = Field(default_factory=list)
    """These policies are scored once, or once in each stage of a curriculum, and drawn on the run's curves.
    Each is `random`, a function as `module:function`, or the path of a checkpoint or a run directory."""
    video_steps: Count | None = None
    """With the first score after each so many env steps, and with the last score, one more episode is
    recorded in the run's `videos` folder. This needs the `video` extra."""

    @property
    def confirmation_episodes(self) -> int:
        """The number of episodes that confirm a score, with the default filled in."""
        return self.confirm_episodes or 3 * self.episodes

    @field_validator("opponents", "baselines")
    @classmethod
    def _absolute_paths(cls, names: list[Any]) -> list[Any]:
        return [name if is_script(name) else str(files.absolute(name)) for name in names]


def is_script(policy: Any) -> bool:
    """Says whether a policy is given as `random`, `module:function` or a function, rather than as a path."""
    return policy == "random" or is_reference(policy) or callable(policy)


class LeagueSettings(Section):
    """The `league` section sets up self-play against snapshots of the policies in training."""

    opponents: Literal["latest", "uniform", "prioritized", "psro"] | None = None
    """Setting this turns self-play on, and says how each episode's opponent is drawn from the pool of
    snapshots: `latest`, `uniform`, `prioritized` or `psro`."""
    every_steps: Count = 20_000
    """The next snapshot is taken this many env steps after the last one joined the pool."""
    pool: Annotated[Count, Field(ge=2, le=256)] = 16
    """The pool of opponents holds at most this many snapshots."""
    games: Count = 20
    """A new snapshot is ranked by playing this many games against each member of the pool."""
    mirror: Fraction = 0
    """In this fraction of the episodes, the weights in training play both sides and learn from both."""
    sample: Flag | Auto = "auto"
    """If true, snapshots draw their actions as collectors do; if false, they act greedily. `auto` is true,
    except under PSRO."""

    @property
    def sampled(self) -> bool:
        """Whether snapshots draw their actions. PSRO's are best responses, which need not."""
        return self.opponents != "psro" if self.sample == "auto" else self.sample
