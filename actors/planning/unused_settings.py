"""Finds the settings that would have no effect, given the others, and budgets that end before any update.

A setting counts as given when it is off its default, since a saved config lists them all. One that only
tunes a part that is switched off gets a warning, so that an override can switch that part off. One that
asks for something that would not happen is fatal: it refuses a new run.
"""

import functools
import math
from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple

from pydantic import BaseModel

from repertory.actors.planning.plan import Plan, PolicyPlan
from repertory.core.algorithms.base import Algorithm
from repertory.core.algorithms.bc import BC
from repertory.core.config.former_defaults import FORMER_DEFAULTS
from repertory.core.config.presets import preset_holds
from repertory.core.envs.env_info import EnvInfo
from repertory.core.errors import Concern
from repertory.core.settings.replay import ReplaySettings

_OFFLINE = "data.share is 1, so nothing is collected"


class _Rule(NamedTuple):
    """Says whether some settings have no effect in this run.

    Attributes:
        keys: The settings' dotted keys within their section, separated by spaces.
        unused: Is true if they have no effect.
        reason: Why they would have none.
        fatal: Whether giving one of them then refuses a new run.
    """

    keys: str
    unused: object
    reason: str
    fatal: bool = False


def unused_settings(plan: Plan, env: EnvInfo, algorithms: Mapping[str, Algorithm]) -> Iterator[Concern]:
    """Yields a concern for each setting that was given, but would have no effect."""
    config = plan.config
    yield from _concerns(_run_rules(plan, env), prefix="", given=_given_keys(config, "", {}))
    if any(hook.every > 1 and hook.when.endswith("run") for hook in config.learner.hooks):
        yield Concern("learner.hooks", "`every` counts updates, so a hook around the run does not use it")
    if len(config.env.variants) > 1 and any(policy.table.settings.her for policy in plan.policies):
        text = "replay.her computes every reward in the first of env.variants, so their rewards must agree"
        yield Concern("env.variants", text)

    verdicts_by_key: dict[str, list[Concern | None]] = {}
    for policy in plan.policies:
        if not policy.frozen:
            for key, verdict in _policy_verdicts(plan, policy, algorithms[policy.name]):
                verdicts_by_key.setdefault(key, []).append(verdict)
    # A key of `policy` reaches every policy, so it is unused only if none of them uses it.
    for verdicts in verdicts_by_key.values():
        if verdicts[0] and all(verdicts):
            yield verdicts[0]


def unmet_budgets(plan: Plan) -> Iterator[Concern]:
    """Yields a concern for each policy that `stop.env_steps` would stop before its first update."""
    budget = None if plan.config.data.offline else plan.config.stop.env_steps
    for policy in plan.policies:
        steps, key = first_update(policy)
        if budget and not policy.frozen and budget * policy.stored_lanes < steps * plan.envs:
            whose = f" of policy {policy.name}" if plan.config.policies else ""
            text = f"stop.env_steps ({budget:,}) ends the run before the first update{whose}, which needs"
            yield Concern("stop.env_steps", f"{text} {steps:,} agent steps; raise it, or lower {key}")


def first_update(policy: PolicyPlan) -> tuple[int, str]:
    """Returns the fewest agent steps that come before a policy's first update, and the setting behind it."""
    wants = policy.table.wants
    if wants.most_lag is not None:
        has_rollout_steps = hasattr(policy.settings, "rollout_steps")
        return wants.steps, "policy.rollout_steps" if has_rollout_steps else "policy.batch_size"
    if wants.writer:
        return 1, "collector.fragment"

    replay = policy.table.settings
    if replay.turns:
        pace_steps = replay.turns.samples or 0
        pace_key = "replay.turns.samples"
    else:
        pace_steps = math.ceil(wants.steps * wants.span / (replay.samples_per_insert or math.inf))
        pace_key = "the ratio of policy.batch_size to replay.samples_per_insert"
    key = "replay.warmup" if replay.warmup >= pace_steps else pace_key
    return max(replay.warmup + pace_steps, 1), key


def _policy_verdicts(
    plan: Plan, policy: PolicyPlan, algorithm: Algorithm
) -> Iterator[tuple[str, Concern | None]]:
    """Yields each key that was given for one policy, with a concern if that policy does not use it."""
    entry = plan.config.entry(policy.name)
    yield from _verdicts(entry.settings, "policy.", _policy_rules(algorithm), defaults={})
    if algorithm.wants.replayed:
        defaults = {} if policy.table.settings.sampler == "fifo" else policy.settings.replay_defaults()
        yield from _verdicts(
            entry.replay, "replay.", _replay_rules(entry.replay, offline=plan.config.data.offline), defaults
        )


def _verdicts(
    section: BaseModel, prefix: str, rules: list[_Rule], defaults: Mapping[str, Any]
) -> Iterator[tuple[str, Concern | None]]:
    """Yields each key that was given in a section, with the concern of the first rule that it breaks."""
    given = _given_keys(section, prefix, defaults)
    first_concerns: dict[str, Concern] = {}
    for concern in _concerns(rules, prefix, given):
        first_concerns.setdefault(concern.key, concern)
    for key in given:
        yield key, first_concerns.get(key)


def _concerns(rules: list[_Rule], prefix: str, given: list[str]) -> Iterator[Concern]:
    """Yields a concern for each of the `given` keys that a rule finds unused."""
    for rule in rules:
        if not rule.unused:
            continue
        advice = "; remove it" if rule.fatal else ""
        for name in rule.keys.split():
            key = prefix + name
            if key in given:
                yield Concern(key, f"{key} is unused: {rule.reason}{advice}", rule.fatal)


def _given_keys(section: BaseModel, prefix: str, defaults: Mapping[str, Any]) -> list[str]:
    """Returns the dotted keys that are off their defaults. A subsection with such a key is among them.

    `defaults` replace those that the section's class declares.
    """
    defaults = {**_declared_defaults(type(section)), **defaults}
    keys = []
    for name, value in section:
        default = defaults.get(name, {})
        if isinstance(value, BaseModel) and default == {}:
            inner_keys = _given_keys(value, f"{prefix}{name}.", {})
            if inner_keys:
                keys += [prefix + name, *inner_keys]
        elif name in defaults:
            if isinstance(value, BaseModel) and default is not None:
                default = type(value).model_validate(default)
            if value != default and (prefix + name, value) not in FORMER_DEFAULTS.items():
                keys.append(prefix + name)
    return keys


@functools.cache
def _declared_defaults(section_class: type[BaseModel]) -> dict[str, Any]:
    return {
        name: field.get_default(call_default_factory=True)
        for name, field in section_class.model_fields.items()
        if not field.is_required()
    }


def _run_rules(plan: Plan, env: EnvInfo) -> list[_Rule]:
    """Returns the rules for the settings of the run as a whole."""
    config = plan.config
    evaluator = config.evaluator
    trained = [policy for policy in plan.policies if not policy.frozen]
    uses_replay = any(policy.table.wants.replayed for policy in trained)
    scored_during_run = evaluator.every_steps or evaluator.every_updates or config.league.opponents == "psro"
    hindsight = any(policy.table.settings.her for policy in trained)
    has_budget = config.stop.env_steps or config.stop.updates or config.stop.seconds
    return [
        _Rule(
            "env.vector",
            unused=config.env.vector is True and not env.vector,
            reason="only a Gymnasium id has a vector form",
            fatal=True,
        ),
        _Rule(
            "env.vector",
            unused=config.env.vector == "envpool" and not env.vector,
            reason="EnvPool has only its own environments, which env.id must name",
            fatal=True,
        ),
        _Rule("preset", unused=not preset_holds(config), reason="it has no key that the config leaves to it"),
        _Rule("env.player_kwargs", unused=not config.env.player, reason="there is no env.player"),
        _Rule("collector checkpoint.replay", unused=config.data.offline, reason=_OFFLINE),
        _Rule("env.curriculum league", unused=config.data.offline, reason=_OFFLINE, fatal=True),
        _Rule(
            "env",
            unused=not (config.env.given or config.env.external),
            reason="there is no env.id or env.factory",
            fatal=True,
        ),
        _Rule(
            "env.kwargs env.variants env.evaluation_kwargs env.calls env.wrappers env.vector env.player"
            " env.step_timeout env.reset_timeout collector.manager evaluator.envs evaluator.video_steps",
            unused=config.env.external,
            reason="clients run the environment",
            fatal=True,
        ),
        _Rule(
            "env.external.state_size",
            unused=not plan.agent_mapping.with_critic("state"),
            reason="no critic sees the state",
        ),
        _Rule(
            "data.capacity data.reuse data.share",
            unused=not config.data.source,
            reason="there is no data.source",
        ),
        _Rule(
            "env.id env.factory",
            unused=config.data.offline and not (evaluator.episodes or hindsight),
            reason="an offline run only scores in it, and evaluator.episodes is 0",
        ),
        _variants_rule(plan),
        _Rule(
            "replay checkpoint.replay",
            unused=not uses_replay,
            reason="this algorithm trains only on fresh steps",
        ),
        _Rule(
            "collector.longest_episode",
            unused=not any(policy.held for policy in trained),
            reason="no policy is sent whole episodes",
        ),
        _Rule(
            "collector.wait_num collector.timeout",
            unused=config.collector.manager != "subprocess",
            reason="collector.manager is not subprocess",
        ),
        _Rule(
            "learner.inference_wait",
            unused=plan.inference != "learner",
            reason="inference is in each collector",
        ),
        _Rule(
            "learner.cuda_graphs",
            unused=config.learner.cuda_graphs is True and trained[0].training.device == "cpu",
            reason="the learner is on a CPU",
        ),
        _Rule(
            "league", unused=not config.league.opponents, reason="league.opponents is what turns self-play on"
        ),
        _Rule(
            "evaluator.metric evaluator.opponents evaluator.every_updates evaluator.baselines"
            " evaluator.video_steps",
            unused=not evaluator.episodes,
            reason="evaluator.episodes is 0",
        ),
        _Rule(
            "stop.mean_return",
            unused=not scored_during_run,
            reason="no score is due during the run, without evaluator.every_steps or evaluator.every_updates",
            fatal=not has_budget,
        ),
        _Rule(
            "env.curriculum",
            unused=not (scored_during_run and evaluator.episodes)
            and any(not stage.until.env_steps for stage in config.env.curriculum[:-1]),
            reason="a stage waits for a score, and none is due without evaluator.episodes and"
            " evaluator.every_steps",
            fatal=True,
        ),
        _Rule(
            "cluster.key cluster.max_attached",
            unused=not plan.max_attached,
            reason="there is no cluster.listen",
        ),
        _Rule("learner.interface", unused=config.learner.hosts == 1, reason="learner.hosts is 1"),
        _Rule("cluster.ray", unused=config.cluster.mode != "ray", reason="cluster.mode is not ray"),
        _Rule(
            "env.step_timeout env.reset_timeout supervision.idle_timeout supervision.busy_timeout",
            unused=config.cluster.mode == "serial",
            reason="in serial mode no other process can watch for a hang",
        ),
    ]


def _variants_rule(plan: Plan) -> _Rule:
    """Returns the rule for `env.variants`, of which some may get no environment to train or be scored in."""
    config = plan.config
    variants = config.env.variants
    training_envs = (plan.collectors or len(variants)) * plan.groups * plan.envs
    if training_envs < len(variants) and not plan.max_attached:
        reason = f"those after the first {training_envs} get no environment; raise collector.envs"
        return _Rule("env.variants", unused=True, reason=reason)

    evaluation_envs = min(config.evaluator.envs, config.evaluator.episodes)
    envs_per_variant = 2 if config.evaluation_opponents else 1  # A match is a game from each side.
    scored = math.ceil(evaluation_envs / envs_per_variant)
    all_overridden = all(variant.keys() <= config.env.evaluation_kwargs.keys() for variant in variants)
    reason = f"those after the first {scored} are not scored; raise evaluator.envs and evaluator.episodes"
    return _Rule("env.variants", unused=0 < scored < len(variants) and not all_overridden, reason=reason)


def _policy_rules(algorithm: Algorithm) -> list[_Rule]:
    """Returns the rules for the settings under `policy`."""
    settings = algorithm.settings
    model = settings.model
    spec = algorithm.model
    epsilon = getattr(settings, "epsilon", None)
    per_collector = getattr(epsilon, "schedule", None) == "per_collector"
    whole_model = "policy.model.factory is the whole model"
    return [
        _Rule("model.encoder", unused=model.factory, reason=whole_model, fatal=True),
        _Rule("model.hidden model.activation model.layer_norm", unused=model.factory, reason=whole_model),
        _Rule(
            "model.conv model.conv_features",
            unused=model.custom,
            reason="your own module takes the observation",
        ),
        _Rule(
            "model.conv",
            unused=model.conv and not spec.convolutional,
            reason="the observation has no image",
            fatal=True,
        ),
        _Rule(
            "model.kwargs",
            unused=not model.custom,
            reason="there is no policy.model.encoder or policy.model.factory",
            fatal=True,
        ),
        _Rule(
            "adam_eps",
            unused=settings.optimizer not in ("adam", "adamw", "rmsprop"),
            reason="policy.optimizer does not take it",
        ),
        _Rule("model.conv_features", unused=not spec.convolutional, reason="the model has no convolutions"),
        _Rule(
            "model.activation model.layer_norm",
            unused=not spec.hidden,
            reason="policy.model.hidden has no layers, and convolutions take relu",
        ),
        _Rule(
            "model.memory unroll_len burn_in",
            unused=not model.recurrent,
            reason="there is no policy.model.recurrent",
        ),
        _Rule(
            "normalize_observations",
            unused=not spec.standardized,
            reason="it covers floats that are not images, and the observation has none",
            fatal=True,
        ),
        _Rule("log_std", unused=not algorithm.actions.reals, reason="the actions are not continuous"),
        _Rule(
            "scale_actions",
            unused=not algorithm.actions.scalable,
            reason="no continuous action has finite bounds",
            fatal=True,
        ),
        _Rule(
            "epsilon random_steps action_noise",
            unused=getattr(settings, "explore", None),
            reason="policy.explore chooses the actions",
        ),
        _Rule(
            "epsilon.base epsilon.spread",
            unused=not per_collector,
            reason="policy.epsilon.schedule is not per_collector",
        ),
        _Rule(
            "epsilon.start epsilon.end epsilon.steps epsilon.unit",
            unused=per_collector,
            reason="each collector keeps its own",
        ),
        _Rule(
            "temperature_lr target_entropy",
            unused=not getattr(settings, "tune_temperature", True),
            reason="policy.tune_temperature is false",
        ),
        _Rule("gamma reward_clip", unused=isinstance(algorithm, BC), reason="cloning ignores the rewards"),
        _Rule(
            "batch_size",
            unused=algorithm.wants.writer,
            reason="each collector.fragment makes one update",
        ),
    ]


def _replay_rules(replay: ReplaySettings, *, offline: bool) -> list[_Rule]:
    """Returns the rules for the settings under `replay`."""
    unpaced = replay.samples_per_insert is None
    return [
        _Rule(
            "capacity warmup samples_per_insert tolerance max_reuse max_staleness turns",
            unused=offline,
            reason=_OFFLINE,
        ),
        _Rule(
            "alpha beta",
            unused=replay.sampler in ("uniform", "fifo"),
            reason=f"replay.sampler is {replay.sampler}",
        ),
        _Rule(
            "samples_per_insert tolerance",
            unused=replay.turns and not unpaced,
            reason="replay.turns sets the pace",
        ),
        _Rule("tolerance", unused=unpaced, reason="replay.samples_per_insert is null"),
    ]
