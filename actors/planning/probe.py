"""The probe, which finds out what only running users' code or PyTorch can tell about a config.

It runs once, at launch. Unless the run is serial, it has a process of its own.
"""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from repertory.actors.planning import external_runs, gpus, replay_checks, trial_episodes
from repertory.actors.planning.plan import prepare_process
from repertory.core import user_code
from repertory.core.algorithms import lookup
from repertory.core.algorithms.base import Algorithm
from repertory.core.backends.interface import Programs
from repertory.core.backends.native.flat_model import weight_fields
from repertory.core.checkpoints.initial_weights import loaded_revisions, starting_weights
from repertory.core.checkpoints.loading import load_opponents
from repertory.core.checkpoints.scoring import mixture_of
from repertory.core.config.changes import require_usable_schedules
from repertory.core.data import columns, fragments
from repertory.core.data.columns import Field, Fields
from repertory.core.data.episode_function import EpisodeFunction
from repertory.core.datasets.reading import DataSet
from repertory.core.envs.adapters.game import SOLE_AGENT
from repertory.core.envs.agent_mapping import AgentMapping, map_agents
from repertory.core.envs.env_info import EnvInfo
from repertory.core.errors import CheckpointError, Concern, ConfigError, UsageError
from repertory.core.playing.opponents import Mixture, scripted_policies
from repertory.core.preparing import prepare
from repertory.core.seeds import Seeds
from repertory.core.settings.config import Config
from repertory.core.settings.policy import REVISIONS


@dataclass(frozen=True)
class ProbeResult:
    """What the probe found, from which the planner works.

    Attributes:
        env: The environment's agents, spaces and style.
        agent_mapping: Which policy plays which agents.
        weights: The shapes of each policy's weights. A scripted policy has no entry.
        steps: The fields that are recorded of each step, for the same policies.
        programs: What tracing has found, for the same policies.
        gpus: How many GPUs PyTorch can use, or 0 if none is wanted.
        revisions: Each policy's revision of the default network, for `Config.at_revisions`.
        concerns: What the plan should warn of, or refuse.
        resuming: Whether the run continues from a checkpoint.
        data: The size of the data set, if this machine reads one.
    """

    env: EnvInfo
    agent_mapping: AgentMapping
    weights: dict[str, Fields]
    steps: dict[str, Fields]
    programs: dict[str, Programs]
    gpus: int
    revisions: dict[str, int]
    concerns: tuple[Concern, ...]
    resuming: bool
    data: replay_checks.DataSize | None = None


class _Models(NamedTuple):
    """The algorithms and the shapes of their weights, by policy, at certain revisions of the networks."""

    revisions: dict[str, int]
    agent_mapping: AgentMapping
    algorithms: dict[str, Algorithm]
    weights: dict[str, Fields]
    concerns: tuple[Concern, ...] = ()  # about the weights to start from


def probe(
    config: Config,
    registered: Mapping[str, bytes] | None = None,
    resuming: bool = False,
    *,
    checking: bool = False,
    attached: bool = False,
) -> ProbeResult:
    """Builds the environment and the models once, and checks the rest of the code that the config names.

    Args:
        config: The run's config.
        registered: The Gymnasium specs that the caller has registered, pickled.
        resuming: Whether the run continues from a checkpoint, and so loads no starting weights.
        checking: Whether this is for `--check`. It then always plays a few steps, since no collector or
            evaluator will.
        attached: Whether this is for a host that only collects, and so needs no data set.
    """
    from repertory.core.envs import build

    prepare_process(config, registered or {})
    data_set = DataSet(config.data.source) if config.data.source and not attached else None
    if config.env.external:
        env = external_runs.probe_env(config)
    elif data_set and not config.env.given:
        env = EnvInfo({SOLE_AGENT: data_set.spaces()})
    else:
        env = build.probe(config.env, Seeds(config.seed))
    models = _make_models(config, env, {}) if resuming else _models_for_starting_weights(config, env)
    config = config.at_revisions(models.revisions)
    steps = {name: _step_fields(algorithm) for name, algorithm in models.algorithms.items()}

    for name in models.algorithms:
        replay_checks.check_replay(config, name, models.algorithms[name])
        models.algorithms[name].wiring.require_optimizers()
    require_usable_schedules(config)
    _check_hooks(config)
    if config.env.external:
        external_runs.check_metric(config, models.agent_mapping)
    _check_league(config, models.agent_mapping)
    data = replay_checks.check_data(config, data_set, models.algorithms, steps) if data_set else None

    for name, algorithm in models.algorithms.items():
        algorithm.wiring.adopt(_trace(config, algorithm, steps[name]))
    programs = {name: algorithm.wiring.programs for name, algorithm in models.algorithms.items()}
    gpu_count, gpu_concerns = gpus.find(config, programs)

    rng = Seeds(0).generator()
    scripted_policies(config, models.agent_mapping, rng)  # This refuses a script that cannot be used.
    opponents = _evaluation_opponents(config, models.agent_mapping, rng)
    _check_baselines(config, models.agent_mapping, rng)
    if config.env.given:
        trial_episodes.play_trial_episodes(
            config, models.agent_mapping, models.algorithms, opponents, thoroughly=checking
        )

    concerns = [*env.concerns, *models.concerns, *_model_concerns(config, models.algorithms), *gpu_concerns]
    return ProbeResult(
        env=env,
        agent_mapping=models.agent_mapping,
        weights=models.weights,
        steps=steps,
        programs=programs,
        gpus=gpu_count,
        revisions=models.revisions,
        concerns=tuple(dict.fromkeys(concerns)),  # Each is kept once.
        resuming=resuming,
        data=data,
    )


def _make_models(config: Config, env: EnvInfo, revisions: dict[str, int]) -> _Models:
    config = config.at_revisions(revisions)
    agent_mapping = map_agents(config, env)
    algorithms = {}
    for name, spaces in agent_mapping.spaces.items():
        entry = config.entry(name)
        if entry.script:
            continue
        algorithms[name] = lookup.find(entry.settings.algorithm)(entry.settings, spaces)
        algorithms[name].wiring.require_complete()
        if spaces.mask:
            algorithms[name].wiring.require_maskable()
    weights = {name: weight_fields(algorithm.model) for name, algorithm in algorithms.items()}
    return _Models(revisions, agent_mapping, algorithms, weights)


def _models_for_starting_weights(config: Config, env: EnvInfo) -> _Models:
    """Makes the models at the newest revision that the weights to start from fit, if there are any.

    A plain state dict does not say its revision, so each is tried.
    """
    names = [name for name in map_agents(config, env).agents if not config.entry(name).script]
    refusals: list[ConfigError] = []
    for revision in REVISIONS:
        models = _make_models(config, env, loaded_revisions(config, names, revision))
        try:
            loaded = starting_weights(config, models.algorithms, models.weights)
        except ConfigError as error:
            refusals.append(error)
        else:
            differences = [
                Concern("learner.load", each.difference) for each in loaded.values() if each.difference
            ]
            return models._replace(concerns=tuple(differences))
    raise refusals[0]


def _step_fields(algorithm: Algorithm) -> Fields:
    """Returns the fields that are recorded of each step, with those that `policy.on_episode` adds."""
    step = fragments.step_fields(algorithm.spaces.seen, algorithm.recorded)
    if function := algorithm.settings.on_episode:
        step = columns.merged(step, EpisodeFunction(function, step).added(step))
    # Each of these refuses a column whose name is needed on the way to the loss.
    fragments.fragment_fields(step)
    columns.merged(algorithm.wants.fields(step), dict.fromkeys(algorithm.derived, Field("float32")))
    return step


def _trace(config: Config, algorithm: Algorithm, step: Fields) -> Programs:
    """Traces as much of a policy's algorithm as the run could use."""
    learner = config.learner
    if learner.native is False:
        return prepare.for_choosing(algorithm)
    if (learner.device.startswith("cuda") and not algorithm.wants.writer) or learner.bf16:
        return prepare.for_acting(algorithm)
    return prepare.for_training(algorithm, step)


def _check_baselines(config: Config, agent_mapping: AgentMapping, rng: np.random.Generator) -> None:
    for baseline in config.evaluator.baselines:
        try:
            mixture_of(baseline, config, agent_mapping, rng)
        except UsageError as error:
            raise ConfigError(f"evaluator.baselines: {error}", "evaluator.baselines") from None


def _check_hooks(config: Config) -> None:
    for hook in config.learner.hooks:
        function = user_code.resolve(hook.call, "learner.hooks")
        user_code.require_takes(function, "learner.hooks", "the policy in training", **hook.kwargs)


def _check_league(config: Config, agent_mapping: AgentMapping) -> None:
    if config.league.opponents:
        agent_mapping.require_sides("league.opponents")
        if len(agent_mapping.sides_in_training) < 2:
            raise ConfigError("a league needs a policy in training on each side", "league.opponents")


def _evaluation_opponents(
    config: Config, agent_mapping: AgentMapping, rng: np.random.Generator
) -> list[Mixture]:
    try:
        return load_opponents(config.evaluation_opponents, agent_mapping, rng)
    except CheckpointError as error:
        raise ConfigError(f"evaluator.opponents: {error}", "evaluator.opponents") from None


def _model_concerns(config: Config, algorithms: Mapping[str, Algorithm]) -> Iterator[Concern]:
    """Inspects the users' own modules that will be trained, once for each entry of `policies`."""
    by_entry = {name.partition(".")[0]: algorithm for name, algorithm in algorithms.items()}
    for entry_name, algorithm in by_entry.items():
        if algorithm.model.users_code and not config.entry(entry_name).frozen:
            from repertory.core.models import inspection

            yield from inspection.concerns(algorithm.model, algorithm.compares_probabilities)
