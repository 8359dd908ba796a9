"""Writes a plan as the table that is printed at launch."""

from repertory.actors.planning.plan import Plan, PolicyPlan
from repertory.actors.planning.resource_needs import MemoryEstimate
from repertory.core.checkpoints.scoring import named
from repertory.core.replay.limiters import Ratio
from repertory.core.settings.config import Config
from repertory.core.user_code import name_of

_Row = tuple[str, str]  # A row is a label and its text.
_INFERENCE_PLACES = {"learner": "batched in the learner", "collector": "in each collector"}


def describe(plan: Plan) -> str:
    """Returns the plan as a table, with a line for each part of the run."""
    rows = _rows(plan)
    width = max(len(label) for label, _ in rows) + 2
    return "\n".join(f"{label:<{width}}{text}" for label, text in rows)


def _rows(plan: Plan) -> list[_Row]:
    config = plan.config
    rows = [("environment", config.env.id or name_of(config.env.factory))] if config.env.given else []
    if external := config.env.external:
        held = f"answers wait for the learner for up to {external.max_wait:g} s"
        rows.append(("environment", f"external, at {plan.url or external.listen}; {held}"))
    if plan.data:
        rows.append(("data", _data(plan)))
    if stages := config.env.curriculum:
        rows.append(("curriculum", f"stages 0 to {len(stages) - 1}, starting in {config.env.stage}"))
    for policy in plan.policies:
        suffix = f" {policy.name}" if config.policies else ""
        rows += [(label + suffix, text) for label, text in _policy_rows(policy, offline=config.data.offline)]
    for name, entry in config.policies.items():
        if entry.script:
            rows.append((f"policy {name}", f"the script {name_of(entry.script)}"))
    if config.league.opponents:
        rows.append(("league", _league(config)))
    if not config.data.offline:
        rows.append(("collectors", _collectors(plan)))
    if plan.max_attached:
        rows.append(("attached", f"up to {plan.max_attached:,} more collectors, through {plan.listen}"))
    if config.metrics.loggers:
        rows.append(("loggers", ", ".join(config.metrics.loggers)))
    if config.preset != "balanced":
        rows.append(("preset", config.preset))
    if config.learner.in_group:
        rows.append(("learners", _learners(config)))
    if not config.data.offline:
        rows.append(("inference", _inference(plan)))
    rows += [
        ("evaluator", _evaluator(config)),
        ("stop", _stop_rules(config)),
        ("mode", f"{config.cluster.mode}, with {plan.cores} cores"),
        ("memory", str(MemoryEstimate.of(plan))),
    ]
    rows += [("note", note) for note in plan.notes]
    rows += [("warning", warning) for warning in plan.warnings]
    return rows


def _learners(config: Config) -> str:
    learner = config.learner
    if learner.hosts == 1:
        return f"{learner.count}, sharing each batch"
    return (
        f"{learner.count} on each of {learner.hosts} hosts, sharing each batch; after the start, training"
        f" goes on with at least {learner.min_hosts}"
    )


def _data(plan: Plan) -> str:
    assert plan.data
    table = next(policy.table for policy in plan.policies if not policy.frozen)
    recorded = table.recorded or table
    text = f"{plan.config.data.source}: {plan.data.steps:,} steps in {plan.data.episodes:,} episodes"
    if recorded.rows < plan.data.rows:
        text += f", streamed through {recorded.rows:,} rows"
    if table.recorded:
        return f"{text}, for {recorded.wants.steps:,} of each batch's {table.wants.steps:,} draws"
    return f"{text}, offline; each step that is trained on counts as an env step"


def _policy_rows(policy: PolicyPlan, *, offline: bool) -> list[_Row]:
    text = f"{name_of(policy.settings.algorithm)}: {policy.spaces.observation} -> {policy.spaces.action}"
    if policy.spaces.mask:
        text += ", masked"
    if len(policy.agents) > 1:
        text += f", for {len(policy.agents)} agents"
    if policy.frozen:
        return [("policy", f"{text}, frozen")]
    differs = policy.why_acting_torch and policy.why_acting_torch != policy.why_torch
    acting = [("acting", f"PyTorch ({policy.why_acting_torch})")] if differs else []
    rows = [
        ("policy", text),
        ("updates", _updates(policy)),
        *acting,
        *([] if offline else _table_rows(policy)),
    ]
    if her := policy.table.settings.her:
        rows.append(("hindsight", f"{her.goals:g} {her.strategy} goals for each real one"))
    return rows


def _updates(policy: PolicyPlan) -> str:
    backend = policy.training
    if not policy.why_torch:
        threads = "" if backend.threads == 1 else f", {backend.threads} threads"
        obstacle = policy.programs.optimizer_obstacle
        return f"native kernels on cpu{threads}" + (
            f"; the optimizer's step in PyTorch ({obstacle})" if obstacle else ""
        )
    options = [f"{backend.threads} thread(s)"]
    if backend.graphs:
        options.append("CUDA graphs")
    if backend.bf16:
        options.append("bf16")
    return f"PyTorch on {backend.device}, {', '.join(options)} ({policy.why_torch})"


def _table_rows(policy: PolicyPlan) -> list[_Row]:
    """Returns the rows that say what a policy trains on, and at what pace."""
    wants = policy.table.wants
    if row := wants.describe():
        return [row]

    settings = policy.table.settings
    limiter = policy.table.limiter
    text = f"{name_of(settings.sampler)}, {settings.capacity:,} steps, warm-up {settings.warmup:,}"
    rows = [("replay", text)]
    if isinstance(limiter, Ratio) and limiter.ratio:
        whose = "team" if policy.spaces.team else "agent"
        updates = f"{limiter.ratio / wants.steps:.3g} updates per {whose} step"
        samples = f"{settings.samples_per_insert:g} samples per insert"
        rows.append(("pace", f"{samples} ({updates}), within {limiter.tolerance:,} steps"))
    elif turns := settings.turns:
        amount = f"{turns.samples:,} agent steps" if turns.samples else f"{turns.episodes:,} episodes"
        rows.append(("pace", f"by turns: {amount}, then {turns.updates:,} updates"))
    return rows


def _league(config: Config) -> str:
    league = config.league
    snapshots = f"up to {league.pool} snapshots, one every {league.every_steps:,} env steps"
    return f"{league.opponents}, among {snapshots}"


def _collectors(plan: Plan) -> str:
    collector = plan.config.collector
    if plan.config.env.external:
        steps = plan.fragment * plan.envs
        return f"1, for up to {plan.envs:,} episodes at once, fragments of {steps:,} env steps"
    parts = [f"{plan.collectors} x {plan.groups * plan.envs} environments"]
    if plan.groups > 1:
        parts.append("in two overlapping groups")
    if collector.fragment == "episode":
        parts.append("whole episodes")
    else:
        parts.append(f"fragments of {plan.fragment} steps")
    if collector.manager == "subprocess":
        parts.append("each in a process")
    return ", ".join(parts)


def _inference(plan: Plan) -> str:
    place = _INFERENCE_PLACES[plan.inference]
    return f"{place} (auto)" if plan.config.collector.inference == "auto" else place


def _evaluator(config: Config) -> str:
    evaluator = config.evaluator
    if not evaluator.episodes:
        return "off"
    times = []
    if evaluator.every_steps:
        times.append(f"every {evaluator.every_steps:,} env steps")
    if evaluator.every_updates:
        times.append(f"every {evaluator.every_updates:,} updates")
    if config.league.opponents == "psro":
        times.append("at each snapshot")
    when = " and ".join(times) or "at the end"

    whose = " of the clients'" if config.env.external else ""
    text = f"{evaluator.episodes}{whose} episodes {when}"
    if evaluator.metric != "return":
        text += f", by {evaluator.metric}"
    if config.evaluation_opponents:
        text += f", against {', '.join(config.evaluation_opponents)}"
    if evaluator.baselines:
        text += f", beside {', '.join(named(evaluator.baselines))}"
    return text


def _stop_rules(config: Config) -> str:
    rules = [f"{name} {value:,.10g}" for name, value in config.stop if value is not None]
    return " or ".join(rules) or "on Ctrl-C or `repertory stop`"
