"""`repertory.report`, which writes runs' curves and scores as one HTML page that loads nothing."""

import os
from collections.abc import Iterable
from pathlib import Path

from repertory.actors.reporting import sections
from repertory.actors.reporting.runs import RunGroups, grouped, read_runs
from repertory.core.errors import UsageError


def report(
    runs: str | os.PathLike[str] | Iterable[str | os.PathLike[str]], out: str | os.PathLike[str]
) -> int:
    """Writes one self-contained HTML page that compares runs.

    Runs that differ only by their seeds are one group, which gets an interquartile mean with a bootstrap
    interval. None of the runs' code is imported.

    Args:
        runs: A run directory or a folder of them, or several of either.
        out: The file to write, whose name ends in `.html`.

    Returns:
        The number of runs on the page.

    Raises:
        ValueError: A path holds no run, or `out` cannot be written.

    Example:
        ```python
        results = [repertory.train("ppo.yaml", {"seed": seed}) for seed in range(5)]
        repertory.report([result.run_dir for result in results], "report.html")
        ```
    """
    file = Path(out).expanduser()
    if file.suffix.lower() not in (".html", ".htm"):
        raise UsageError(f"the report's name should end in .html, and {out} does not")
    paths = [runs] if isinstance(runs, str | os.PathLike) else runs
    records = read_runs([Path(path).expanduser() for path in paths])
    if not records:
        raise UsageError("a report needs at least one run")
    try:
        file.write_text(page(grouped(records)), encoding="utf-8", errors="replace")
    except OSError as error:
        raise UsageError(f"cannot write {out}: {error.strerror}") from None
    return len(records)


def page(groups: RunGroups) -> str:
    """Returns the HTML of the report on some runs."""
    runs = [run for members in groups.values() for run in members]
    parts = [
        sections.head("Repertory report", "default-src 'none'; style-src 'unsafe-inline'"),
        "<h1>Repertory report</h1>",
        sections.score_table(groups),
        sections.METHOD,
        sections.main_charts(groups),
        sections.other_charts(groups),
        "<h2>Time per stage</h2>",
        sections.stage_table(groups),
        "<h2>Runs</h2>",
        sections.run_table(runs),
    ]
    if with_league := [run for run in runs if run.status.get("league")]:
        parts.append("<h2>League</h2>")
        parts += [sections.league_table(run) for run in with_league]
    if with_events := [run for run in runs if run.events or run.status.get("error")]:
        parts.append("<h2>Restarts and other events</h2>")
        parts += [sections.events(run) for run in with_events]
    parts.append("</html>\n")
    return "\n".join(parts)
