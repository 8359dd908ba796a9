"""Works out where the time goes: each actor's busy share, the stage that limits the run, and the remedy."""

import collections
from dataclasses import dataclass, field

from repertory.actors.planning.plan import Plan
from repertory.actors.runtime.messages import Address, Report

_STAGES = ("collector", "learner", "replay", "inference", "gateway")  # These roles can limit a run.
_SATURATED = 0.8  # An actor or a machine that is busy for more than this share has no time to spare.


@dataclass
class Usage:
    """This is how one actor spent its time over some stretch of the run, summed from its reports.

    Attributes:
        seconds: The length of the stretch.
        cpu: The processor seconds that the actor's whole process used.
        spent: The seconds for which the actor was busy, by activity.
    """

    seconds: float = 0
    cpu: float = 0
    spent: dict[str, float] = field(default_factory=lambda: collections.defaultdict(float))

    def add(self, report: Report) -> None:
        """Extends the stretch by one report."""
        self.seconds += report.seconds
        self.cpu += report.cpu
        for activity, seconds in report.spent.items():
            self.spent[activity] += seconds

    def share(self, activity: str | None = None) -> float:
        """Returns the share of the time that went on one activity, or by default on all of them."""
        if not self.seconds:
            return 0
        busy_seconds = sum(self.spent.values()) if activity is None else self.spent.get(activity, 0)
        return min(busy_seconds / self.seconds, 1)


class Load(dict[str, Usage]):
    """A load is each actor's `Usage` over the same stretch of the run, by the actor's name."""

    def add(self, name: str, report: Report) -> None:
        """Adds a report from the actor with that name."""
        self.setdefault(name, Usage()).add(report)

    def _mean_share(self, role: str, activity: str | None = None) -> float:
        """Returns the mean of `Usage.share` over the actors with a role, or 0 if there are none."""
        shares = [usage.share(activity) for name, usage in self.items() if Address(name, 0).role == role]
        return sum(shares) / len(shares) if shares else 0

    def _cores_used(self) -> float:
        # Inference is a thread of the learner, whose figure is for the whole process.
        processes = [usage for name, usage in self.items() if name != "inference"]
        return sum(usage.cpu / usage.seconds for usage in processes if usage.seconds)

    def bottleneck(self, plan: Plan) -> tuple[str, str]:
        """Returns the stage that limits the run, and advice on what to change."""
        busy = {role: self._mean_share(role) for role in _STAGES}
        busiest = max(busy, key=lambda role: busy[role])
        if plan.url and busiest != "learner" and busy[busiest] >= 0.5:
            return "collector", "have each request carry many episodes, through /v1/batch"
        if plan.url and busy[busiest] < 0.5:
            return "collector", "the run has time to spare; start more clients"
        if plan.max_attached and busy[busiest] < 0.5:
            return "collector", "the head has time to spare; attach more collectors"
        if busiest == "gateway":
            return busiest, "raise collector.fragment or collector.envs, or set collector.inference=collector"

        crowded = self._cores_used() > _SATURATED * plan.cores or plan.config.cluster.mode == "serial"
        if crowded and self._mean_share("evaluator") > 0.5:
            advice = "it takes cores from training; raise evaluator.every_steps or lower evaluator.episodes"
            return "evaluator", advice

        # If neither end is full, the time goes on the round trips between them.
        learner_full = 0.5 if plan.in_turns else _SATURATED
        both_have_slack = busy["learner"] < learner_full and busy["collector"] < _SATURATED
        if busiest == "inference" or (plan.inference == "learner" and both_have_slack):
            return "inference", "raise collector.envs, or set collector.inference=collector"
        if busiest == "collector":
            in_environment = self._mean_share("collector", "environments") > busy["collector"] / 2
            return busiest, _collector_advice(plan, crowded=crowded, mostly_in_environment=in_environment)
        if busiest == "learner":
            return busiest, _learner_advice(plan, crowded=crowded)
        if plan.config.data.offline:
            return busiest, "raise data.capacity or data.reuse, so that less is read"
        return busiest, "raise collector.fragment, or drop replay.max_reuse and replay.max_staleness"

    def stages(self) -> dict[str, dict[str, float]]:
        """Returns, for each role, the share of its time that each activity took."""
        activities_by_role = {Address(name, 0).role: usage.spent for name, usage in sorted(self.items())}
        stages = {}
        for role, activities in activities_by_role.items():
            stages[role] = {activity: round(self._mean_share(role, activity), 4) for activity in activities}
        return stages

    def breakdown(self) -> str:
        """Returns a table of each actor's time by activity, with the longest first."""
        lines = []
        for name, usage in sorted(self.items()):
            cpu = "" if name == "inference" else f", process CPU {usage.cpu / usage.seconds:.0%}"
            lines.append(f"{name}: busy {usage.share():.0%} of {usage.seconds:.1f} s{cpu}")
            rows = sorted(usage.spent.items(), key=lambda item: -item[1])
            rows.append(("waiting", usage.seconds * (1 - usage.share())))
            for activity, seconds in rows:
                lines.append(f"  {activity:<14}{seconds:9.3f} s {seconds / usage.seconds:5.0%}")
        return "\n".join(lines)


def _collector_advice(plan: Plan, *, crowded: bool, mostly_in_environment: bool) -> str:
    """Returns what to change when collectors limit the run. `crowded` means that no core is free."""
    if plan.config.cluster.mode == "serial":
        scale_up = "use cluster.mode=processes"
    elif crowded:
        scale_up = "use more cores"
    else:
        scale_up = "raise collector.count"

    if mostly_in_environment:
        vector = f", or try env.vector={plan.better_vector}" if plan.better_vector else ""
        return f"most of its time is in the environment; {scale_up}{vector}"
    return f"most of its time is in acting; raise collector.envs, or {scale_up}"


def _learner_advice(plan: Plan, *, crowded: bool) -> str:
    """Returns what to change when the learner limits the run. `crowded` means that no core is free."""
    policies = plan.policies
    advice = []
    if plan.in_turns and not crowded:
        advice.append("set policy.lag=1 to collect during updates")

    if all(policy.table.wants.writer for policy in policies):
        advice.append("raise collector.fragment or collector.envs")
    else:
        if plan.config.data.offline:
            advice.append("narrow policy.model.hidden")
        elif all(policy.table.wants.most_lag is None for policy in policies):
            advice.append("lower replay.samples_per_insert")
        elif any(hasattr(policy.settings, "epochs") for policy in policies):
            advice.append("lower policy.epochs")
        advice.append("raise policy.batch_size")

    if any(policy.why_torch and policy.training.device == "cpu" for policy in policies):
        advice.append("use a GPU")
    return ", or ".join(advice)
