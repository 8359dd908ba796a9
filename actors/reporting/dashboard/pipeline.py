"""Draws a run's stages as inline SVG, with how busy each is and which of them limits the run."""

import statistics
from collections.abc import Iterator, Mapping
from typing import Any

from repertory.actors.reporting.sections import escape

_WIDTH, _HEIGHT = 164, 74  # of a stage's box
# Each stage's column and row, and what flows from it to which stage.
_PLACES = {
    "collector": (0, 0),
    "replay": (1, 0),
    "learner": (2, 0),
    "evaluator": (3, 0),
    "inference": (0, 1),
    "gateway": (1, 1),
}
_FLOWS = {
    "collector": ("replay", "steps"),
    "replay": ("learner", "batches"),
    "learner": ("evaluator", "weights"),
    "inference": ("collector", "actions"),
    "gateway": ("replay", "hosts' steps"),
}
_ARROW = (
    '<defs><marker id="tip" viewBox="0 0 8 8" refX="8" refY="4" markerWidth="7" markerHeight="7"'
    ' orient="auto"><path d="M0 0L8 4L0 8z" fill="#888"/></marker></defs>'
)


def pipeline(status: Mapping[str, Any]) -> str:
    """Returns the picture of a status, or nothing until it has actors."""
    loads = _loads(status)
    if not loads:
        return ""
    parts = [_ARROW]
    for role, (count, busy) in loads.items():
        parts += _box(role, count, busy, limiting=role == status.get("bottleneck"))
        if role in _FLOWS and _FLOWS[role][0] in loads:
            parts += _arrow(role, *_FLOWS[role])
    height = max(_corner(role)[1] for role in loads) + _HEIGHT + 2
    return f'<svg class="pipeline" viewBox="0 0 858 {height}" role="img">{"".join(parts)}</svg>'


def _loads(status: Mapping[str, Any]) -> dict[str, tuple[int, float]]:
    """Returns the number of actors in each stage, and the mean share of their time that they are busy."""
    loads = {}
    for role in _PLACES:
        shares = [actor["busy"] for actor in status["actors"] if actor["role"] == role]
        activities = (status.get("stages") or {}).get(role)  # over the whole run, once it has ended
        if shares or activities:  # Inference is a thread of the learner, and so not among the actors.
            busy = sum(activities.values()) if activities else statistics.fmean(shares)
            loads[role] = (max(len(shares), 1), min(busy, 1))
    return loads


def _corner(role: str) -> tuple[int, int]:
    column, row = _PLACES[role]
    return 2 + column * (_WIDTH + 66), 2 + row * (_HEIGHT + 40)


def _box(role: str, count: int, busy: float, *, limiting: bool) -> Iterator[str]:
    x, y = _corner(role)
    bar = _WIDTH - 24
    name = role if count == 1 else f"{count} {role}s"
    yield f'<g class="stage{" limiting" * limiting}" data-role="{role}">'
    yield f'<rect class="box" x="{x}" y="{y}" width="{_WIDTH}" height="{_HEIGHT}" rx="6"/>'
    yield f'<text class="name" x="{x + 12}" y="{y + 22}">{name}</text>'
    yield f'<rect class="track" x="{x + 12}" y="{y + 32}" width="{bar}" height="10"/>'
    yield f'<rect class="load" x="{x + 12}" y="{y + 32}" width="{bar * busy:.0f}" height="10"/>'
    yield f'<text x="{x + 12}" y="{y + 61}">{busy:.0%} busy{", bottleneck" * limiting}</text></g>'


def _arrow(source: str, target: str, label: str) -> Iterator[str]:
    (x, y), (to_x, to_y) = _corner(source), _corner(target)
    if y == to_y:
        path = f"M{x + _WIDTH} {y + _HEIGHT // 2}H{to_x}"
        place = f'x="{(x + _WIDTH + to_x) // 2}" y="{y + _HEIGHT // 2 - 7}" text-anchor="middle"'
    else:
        path = f"M{x + _WIDTH // 2} {y}V{to_y + _HEIGHT}"
        place = f'x="{x + _WIDTH // 2 + 8}" y="{y - 14}"'
    yield f'<path d="{path}" stroke="#888" marker-end="url(#tip)"/><text {place}>{escape(label)}</text>'
