"""The tables and charts that the report and the dashboard are made of.

Whatever comes from a run is escaped.
"""

import html
import statistics
from collections.abc import Iterable, Iterator, Mapping, Sequence

import numpy as np

from repertory.actors.monitoring.status_text import score
from repertory.actors.reporting.charts import chart, colour_of
from repertory.actors.reporting.runs import RunGroups, RunRecord, group_curve
from repertory.actors.runtime.output.streams import printable
from repertory.core.data.columns import Array
from repertory.core.playing.confidence import bootstrap_interval, half_interval, interquartile_mean

_MAIN_METRICS = ("evaluator/score", "collector/return", "env_steps_per_second", "curriculum/stage")
_BASELINE = "baseline/"
_MOST_CHARTS = 90  # of other metrics
_MOST_EVENTS = 200  # of one run
_LEAST_SHARE = 0.005  # An activity that takes less of an actor's time is not listed.
_BAR_PIXELS = 120  # the width of the bar of an actor that is always busy
METHOD = (
    "<p>Runs that differ only by seed are one group. Each ± is a 95% interval of its mean. IQM is"
    " the mean of the"
    " middle half of its final scores, with a 95% bootstrap interval, and the curves and their bands"
    " are the same."
    " With fewer than five runs, a bootstrap interval is too narrow. Curves are by env steps, and a run that"
    " ended early keeps its last value.</p>"
)
_STYLE = """<style>
body { font: 14px/1.45 system-ui, sans-serif; color: #222; max-width: 1280px }
body { margin: 24px auto; padding: 0 20px }
h1 { font-size: 22px } h2 { font-size: 17px; margin-top: 28px } h3 { font-size: 14px; margin-bottom: 4px }
table { border-collapse: collapse } th, td { padding: 3px 12px; text-align: right; white-space: nowrap }
th { border-bottom: 1px solid #bbb } td { border-bottom: 1px solid #eee; font-variant-numeric: tabular-nums }
th:first-child, td:first-child { text-align: left; padding-left: 0; white-space: normal }
.charts { display: grid; grid-template-columns: repeat(auto-fill, minmax(320px, 1fr)); gap: 12px }
figure { margin: 0 } figcaption { font-weight: 600; padding-left: 11%; overflow-wrap: anywhere }
svg text { font-size: 11px; fill: #666 } .grid { stroke: #e8e8e8 } .wide { overflow-x: auto }
i { display: inline-block; width: 11px; height: 11px; margin-right: 7px; border-radius: 2px }
p, summary { color: #555 } summary { cursor: pointer; margin: 10px 0 } pre { white-space: pre-wrap }
</style>"""


def head(title: str, policy: str) -> str:
    """Returns the start of a page, with that content security policy."""
    return (
        f'<!doctype html><html lang="en"><meta charset="utf-8"><title>{escape(title)}</title>\n'
        '<meta name="viewport" content="width=device-width, initial-scale=1">\n'
        f'<meta http-equiv="Content-Security-Policy" content="{policy}">\n{_STYLE}'
    )


def escape(value: object) -> str:
    """Returns a value as text that is safe in HTML."""
    return html.escape(printable(str(value)))


def table(headings: Iterable[object], rows: Iterable[Iterable[str]]) -> str:
    """Returns a table. It escapes the headings, but the cells must already be HTML."""
    top = "".join(f"<th>{escape(heading)}</th>" for heading in headings)
    body = ""
    for row in rows:
        cells = "".join(f"<td>{cell}</td>" for cell in row)
        body += f"<tr>{cells}</tr>"
    return f'<div class="wide"><table><tr>{top}</tr>{body}</table></div>'


def score_table(groups: RunGroups) -> str:
    """Returns the table of scores and speeds, which has a row for each config and is the charts' legend."""
    headings = (
        "group",
        "runs",
        "solved",
        "final score",
        "IQM",
        "best score",
        "env steps",
        "env steps/s",
        "restarts",
    )
    rows = [_score_row(name, runs, colour_of(index)) for index, (name, runs) in enumerate(groups.items())]
    return table(headings, rows)


def _score_row(name: str, runs: Sequence[RunRecord], colour: str) -> list[str]:
    solved = sum(run.status["status"] == "solved" for run in runs)
    env_steps = statistics.fmean(run.status["env_steps"] for run in runs)
    speed = statistics.fmean(run.status["env_steps_per_second"] for run in runs)
    restarts = sum(run.status["restarts"] for run in runs)
    return [
        f'<i style="background: {colour}"></i>{escape(name)}',
        f"{len(runs)}",
        f"{solved}",
        _mean_score(_final_score(run) for run in runs),
        _interquartile_score(_final_score(run) for run in runs),
        _mean_score(run.status["best_return"] for run in runs),
        f"{env_steps:,.0f}",
        f"{speed:,.0f}",
        f"{restarts}",
    ]


def _mean_score(scores: Iterable[float | None]) -> str:
    """Returns the mean of the scores that are known, with its 95% interval if they are several."""
    known = [value for value in scores if value is not None]
    if not known:
        return "-"
    mean = score(statistics.fmean(known))
    spread = half_interval(known)
    return mean if spread is None else f"{mean} ± {score(spread)}"


def _interquartile_score(scores: Iterable[float | None]) -> str:
    """Returns the interquartile mean of the known scores, with its bootstrap interval if they are several."""
    known = np.array([value for value in scores if value is not None])
    if not known.size:
        return "-"
    mean = score(float(interquartile_mean(known)))
    low, high = bootstrap_interval(known)
    return mean if known.size == 1 else f"{mean} ({score(low)} to {score(high)})"


def _final_score(run: RunRecord) -> float | None:
    """Returns the score of a run's last evaluation, or None if it had none."""
    curve = run.curves.get("evaluator/score", run.curves.get("evaluator/return"))
    return None if curve is None else float(curve[-1, 1])


def main_charts(groups: RunGroups) -> str:
    """Returns the charts of the score, the training return and the speed, and of any curriculum's stage."""
    return _charts(groups, _MAIN_METRICS)


def _baselines(groups: RunGroups) -> list[tuple[str, Array]]:
    """Returns the label and the curve of each baseline, over all the runs that scored it on one task."""
    curves: dict[tuple[str, str], list[Array]] = {}
    for run in (run for members in groups.values() for run in members):
        task = str(
            [item for item in run.config.items() if item[0].startswith("env.") and item[0] != "env.stage"]
        )
        for name in sorted(name for name in run.curves if name.startswith(_BASELINE)):
            curves.setdefault((name.removeprefix(_BASELINE), task), []).append(run.curves[name])
    return [(escape(name), group_curve(each)) for (name, _), each in curves.items()]


def _charts(groups: RunGroups, metrics: Sequence[str]) -> str:
    """Returns a chart of each metric that some run has, with a line for each config."""
    figures = []
    for metric in metrics:
        lines = {}
        for index, runs in enumerate(groups.values()):
            if curves := [run.curves[metric] for run in runs if metric in run.curves]:
                lines[colour_of(index)] = group_curve(curves)
        if lines:
            picture = chart(lines, _baselines(groups) if metric == "evaluator/score" else ())
            figures.append(f"<figure><figcaption>{escape(metric)}</figcaption>{picture}</figure>")
    return f'<div class="charts">{"".join(figures)}</div>'


def other_charts(groups: RunGroups) -> str:
    """Returns a folded section of the charts of all but the main metrics, with those of busy time last."""
    names = {name for runs in groups.values() for run in runs for name in run.curves} - set(_MAIN_METRICS)
    metrics = sorted(names, key=lambda name: (name.startswith("busy/"), name))
    left_out = len(metrics) - _MOST_CHARTS
    note = f" ({left_out} more are in TensorBoard)" if left_out > 0 else ""
    charts = _charts(groups, metrics[:_MOST_CHARTS])
    return f"<details><summary>Every other metric{note}</summary>\n{charts}</details>"


def stage_table(groups: RunGroups) -> str:
    """Returns the table of where each config's actors spent their time."""
    return table(("group", "role", "busy", "on"), _stage_rows(groups))


def _stage_rows(groups: RunGroups) -> Iterator[list[str]]:
    """Yields a row for each role of each config, which says how busy its actors were, and with what."""
    for name, runs in groups.items():
        stages_by_run = [run.status["stages"] for run in runs if run.status.get("stages")]
        roles = dict.fromkeys(role for stages in stages_by_run for role in stages)
        for index, role in enumerate(roles):
            shares = _mean_shares([stages[role] for stages in stages_by_run if role in stages])
            busy = sum(shares.values())
            bar = f'<i style="width: {_BAR_PIXELS * min(busy, 1):.0f}px; background: #8aa"></i>'
            largest_first = sorted(shares.items(), key=lambda item: -item[1])
            activities = [
                f"{activity} {share:.0%}" for activity, share in largest_first if share >= _LEAST_SHARE
            ]
            yield [
                escape(name) if index == 0 else "",
                escape(role),
                f"{bar}{busy:.0%}",
                escape(", ".join(activities)),
            ]


def _mean_shares(shares_by_run: Sequence[Mapping[str, float]]) -> dict[str, float]:
    """Averages over runs the share of time in each activity that the first run has."""
    return {
        activity: statistics.fmean(shares.get(activity, 0) for shares in shares_by_run)
        for activity in shares_by_run[0]
    }


def run_table(runs: Sequence[RunRecord], links: Mapping[str, str] = {}) -> str:
    """Returns the table that says how each run stands. `links` has the address of any run's own page."""
    headings = "run", "seed", "status", "final score", "env steps", "seconds", "restarts", "limited by"
    rows = []
    for run in runs:
        cells = [
            run.name,
            run.config.get("seed"),
            run.status["status"],
            score(_final_score(run)),
            f"{run.status['env_steps']:,}",
            f"{run.status['seconds']:,.0f}",
            run.status["restarts"],
            run.status.get("bottleneck") or "-",
        ]
        name, *others = map(escape, cells)
        rows.append([f'<a href="{links[run.name]}">{name}</a>' if run.name in links else name, *others])
    return table(headings, rows)


def league_table(run: RunRecord) -> str:
    """Returns a table of the snapshots in a run's league, with their payoffs against each other."""
    league = run.status["league"]
    members = league["members"]
    headings = ["snapshot", "env steps", "Elo", "share"]
    headings += [f"against {member['number']}" for member in members]
    rows = []
    for member, payoffs in zip(members, league["payoff"], strict=True):
        row = [
            escape(member["number"]),
            f"{member['env_steps']:,}",
            f"{member['elo']:.0f}",
            f"{member['share']:.0%}",
        ]
        row += [f"{payoff + 0:+.2f}" for payoff in payoffs]  # Adding 0 turns -0.0 into 0.0.
        rows.append(row)
    return f"<h3>{escape(run.name)}</h3>{table(headings, rows)}"


def events(run: RunRecord) -> str:
    """Returns a folded section of a run's `event_text`."""
    return folded(run.name, event_text(run))


def event_text(run: RunRecord) -> str:
    """Returns a run's last events, and the error that ended it, if one did."""
    return "\n".join([*run.events[-_MOST_EVENTS:], run.status.get("error") or ""])


def folded(title: str, text: str) -> str:
    """Returns some lines of text that are shown on a click."""
    return f"<details><summary>{escape(title)}</summary><pre>{escape(text)}</pre></details>"
