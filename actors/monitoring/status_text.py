"""Formats the parts of a run's status as text."""

from collections.abc import Mapping
from typing import Any


def score(value: float | None) -> str:
    """Formats a return or a score briefly, or as a dash if there is none."""
    if value is None:
        return "-"
    if abs(value) >= 10:
        return f"{value:,.1f}"
    return f"{value:.3g}"


def rate(status: Mapping[str, Any]) -> str:
    """Formats the env steps per second.

    The rate is timed from one update to another, so a run that is warming up has none, and shows a dash.
    """
    steps_per_second = status["env_steps_per_second"]
    return f"{steps_per_second:,.0f}" if steps_per_second else "-"


def counters(status: Mapping[str, Any]) -> str:
    """Formats the run's progress on one line: steps, updates, time, rate, best return and any restarts."""
    text = (
        f"{status['env_steps']:,} env steps, {status['updates']:,} updates, {status['seconds']:,.1f} s,"
        f" {rate(status)} env steps/s, best return {score(status['best_return'])}"
    )
    if status["restarts"]:
        text += f", {status['restarts']} restart(s)"
    return text


def actor_state(actor: Mapping[str, Any]) -> str:
    """Formats what an actor waits on, or else its state."""
    if actor["waiting_on"]:
        return f"waits on {actor['waiting_on']}"
    return str(actor["state"])


def host_line(host: Mapping[str, Any]) -> str:
    """Formats an attached host's collectors, rates and lag on one line."""
    learner = "a learner and " if host.get("shard") else ""
    return (
        f"{host['host']}: {learner}{host['collectors']} collector(s),"
        f" {host['env_steps_per_second']:,.0f} env steps/s, {host['bytes_per_second'] / 1e6:.2f} MB/s,"
        f" lag {host['lag']:.1f}"
    )


def league_lines(league: Mapping[str, Any] | None, most: int = 8) -> list[str]:
    """Formats a table of a league's newest snapshots, or nothing for a run without a league.

    A row gives a snapshot's Elo rating, its share of the episodes, and its payoff against the others.
    """
    if not league:
        return []
    members = league["members"]
    shown = range(len(members))[-most:]
    numbers = "".join(f"{members[column]['number']:>7}" for column in shown)
    lines = [f"{'snapshot':>8}{'env steps':>12}{'Elo':>6}{'share':>7}  |{numbers}"]
    for row in shown:
        standing = "{number:>8}{env_steps:>12,}{elo:>6.0f}{share:>7.0%}".format_map(members[row])
        # Adding 0.0 turns a negative zero into a plain one.
        payoffs = "".join(f"{league['payoff'][row][column] + 0.0:>+7.2f}" for column in shown)
        lines.append(f"{standing}  |{payoffs}")
    return lines


def outcome(status: Mapping[str, Any]) -> str:
    """Formats a status or a summary: the run's state, its counters, and its bottleneck if that is known."""
    text = f"{status['status']}: {counters(status)}"
    if status.get("bottleneck"):
        text += f"\nlimited by {status['bottleneck']}: {status['advice']}"
    return text
