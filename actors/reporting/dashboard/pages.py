"""The dashboard's pages. Each is whole as it is served, and a script replaces the sections that change."""

from collections.abc import Mapping
from typing import Any

from repertory.actors.monitoring.status_text import actor_state, rate, score
from repertory.actors.reporting import sections
from repertory.actors.reporting.dashboard.pipeline import pipeline
from repertory.actors.reporting.runs import RunReader, RunRecord, grouped
from repertory.actors.reporting.sections import escape

_POLICY = (
    "default-src 'none'; style-src 'unsafe-inline'; script-src 'self'; connect-src 'self'; media-src 'self'"
)
_MOST_ACTORS = 200
_STYLE = """<style>
.tiles { display: flex; flex-wrap: wrap; gap: 8px 32px } .tiles b { display: block; font-size: 20px }
.tiles div { color: #666 } .tiles b { color: #222; font-variant-numeric: tabular-nums }
.pipeline { max-width: 858px } .pipeline text { font-size: 12px }
.pipeline .name { font-size: 14px; fill: #222 }
.box { fill: #f7f9fb; stroke: #bbb } .track { fill: #e0e4e8 } .load { fill: #0072b2 }
.limiting .box { stroke: #d55e00; stroke-width: 2 } .limiting .load { fill: #d55e00 }
.columns { display: flex; flex-wrap: wrap; gap: 0 48px } video { max-width: 100%; width: 420px }
pre { background: #f6f6f6; padding: 8px; overflow-wrap: anywhere } h1 { overflow-wrap: anywhere }
#lost { background: #fde8dc; padding: 8px; position: sticky; top: 0 }
</style>"""

# A section that is unchanged is left alone, so that a video plays on and a selection stays.
SCRIPT = """"use strict";
const shown = new Map([...document.querySelectorAll("section")].map(each => [each.id, each.innerHTML]));
const label = details => details.querySelector("summary").textContent;

function show(fresh) {
  const old = document.getElementById(fresh.id);
  if (shown.get(fresh.id) === fresh.innerHTML) return;
  shown.set(fresh.id, fresh.innerHTML);
  const open = new Set([...old.querySelectorAll("details[open]")].map(label));
  for (const details of fresh.querySelectorAll("details")) details.open = open.has(label(details));
  old.replaceWith(fresh);
}

async function refresh() {
  try {
    const response = await fetch(location.href);
    if (!response.ok) throw new Error(response.statusText);
    const page = new DOMParser().parseFromString(await response.text(), "text/html");
    const fresh = [...page.querySelectorAll("section")];
    if (fresh.map(each => each.id).join() !== [...shown.keys()].join()) return location.reload();
    fresh.forEach(show);
    document.getElementById("lost").hidden = true;
  } catch {
    document.getElementById("lost").hidden = false;
  }
  setTimeout(refresh, 1000);
}
setTimeout(refresh, 1000);
"""


def overview(runs: Mapping[str, RunRecord]) -> str:
    """Returns the page that compares runs, given by their keys, and leads to each."""
    if not runs:
        return _page("Repertory", {"waiting": "<p>There is no run here yet.</p>"})
    groups = grouped(list(runs.values()))
    links = {run.name: f"/run/{key}" for key, run in runs.items()}
    return _page(
        f"{len(runs)} runs",
        {
            "scores": sections.score_table(groups) + sections.METHOD,
            "curves": sections.main_charts(groups),
            "runs": "<h2>Runs</h2>" + sections.run_table(list(runs.values()), links),
        },
    )


def run_page(key: str, run: RunRecord, reader: RunReader, *, among_others: bool) -> str:
    """Returns the page of one run."""
    groups = grouped([run])
    status = run.status
    back = '<a href="/">All runs</a> · ' * among_others
    logs = "".join(sections.folded(name, text) for name, text in reader.logs().items())
    return _page(
        run.name,
        {
            "figures": f"<p>{back}{escape(next(iter(groups)))}</p>{_figures(run)}",
            "curves": "<h2>Curves</h2>" + sections.main_charts(groups),
            "other-curves": sections.other_charts(groups),
            "pipeline": f"<h2>Pipeline</h2>{pipeline(status)}{_advice(status)}",
            "actors": f'<div class="columns">{_actors(status)}{_hosts(status)}</div>',
            "league": f"<h2>League</h2>{sections.league_table(run)}" if status.get("league") else "",
            "video": _video(key, max(reader.videos(), default=None)),
            "events": _events(run),
            "logs": f"<h2>Logs</h2>{logs or '<p>No actor has printed anything.</p>'}",
        },
    )


def _page(title: str, by_id: Mapping[str, str]) -> str:
    return "\n".join(
        [
            sections.head(title, _POLICY) + _STYLE,
            '<p id="lost" hidden>The dashboard does not answer, so these figures are out of date.</p>',
            f"<h1>{escape(title)}</h1>",
            *(f'<section id="{name}">{html}</section>' for name, html in by_id.items()),
            '<script src="/live.js"></script></html>\n',
        ]
    )


def _figures(run: RunRecord) -> str:
    status = run.status
    figures = {
        "status": status["status"],
        "env steps": f"{status['env_steps']:,}",
        "updates": f"{status['updates']:,}",
        "seconds": f"{status['seconds']:,.0f}",
        "env steps/s": rate(status),
        "last score": score(status.get("last_return")),
        "best score": score(status["best_return"]),
        "restarts": status["restarts"],
    }
    if run.config.get("env.curriculum"):
        figures["stage"] = run.config.get("env.stage")
    tiles = "".join(f"<div><b>{escape(value)}</b>{name}</div>" for name, value in figures.items())
    return f'<div class="tiles">{tiles}</div>'


def _advice(status: Mapping[str, Any]) -> str:
    if not status.get("bottleneck"):
        return ""
    return f"<p>Limited by {escape(status['bottleneck'])}: {escape(status['advice'])}.</p>"


def _actors(status: Mapping[str, Any]) -> str:
    rows = [
        (
            actor["name"],
            actor["host"],
            actor["pid"] or "-",
            f"{actor['busy']:.0%}" if status["status"] == "running" else "-",
            actor["restarts"],
            actor_state(actor),
        )
        for actor in status["actors"][:_MOST_ACTORS]
    ]
    table = sections.table(
        ("actor", "host", "pid", "busy", "restarts", "state"), (map(escape, row) for row in rows)
    )
    return f"<div><h2>Actors</h2>{table}</div>"


def _hosts(status: Mapping[str, Any]) -> str:
    if not status["listen"]:
        return ""
    rows = [
        (
            host["host"],
            host["collectors"],
            f"{host['env_steps_per_second']:,.0f}",
            f"{host['bytes_per_second'] / 1e6:.2f}",
            f"{host['lag']:.1f}",
        )
        for host in status["hosts"]
    ]
    table = sections.table(
        ("host", "collectors", "env steps/s", "MB/s", "lag"), (map(escape, row) for row in rows)
    )
    return f"<div><h2>Attached hosts</h2>{table}</div>"


def _video(key: str, env_steps: int | None) -> str:
    if env_steps is None:
        return ""
    video = f'<video src="/run/{key}/video/{env_steps}" controls autoplay muted loop></video>'
    return f"<h2>Video at {env_steps:,} env steps</h2>{video}"


def _events(run: RunRecord) -> str:
    text = sections.event_text(run)
    return f"<h2>Restarts and other events</h2><pre>{escape(text)}</pre>" if text.strip() else ""
