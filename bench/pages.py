"""The parts of the manual that benchmarks write."""

import re
from pathlib import Path

DOCS = Path(__file__).parents[1] / "docs"


def figure(value: float) -> str:
    """To three digits."""
    rounded = float(f"{value:.3g}")
    return f"{rounded:,g}" if abs(value) < 1000 else f"{rounded:,.0f}"


def rewrite(page: str, part: str, text: str) -> None:
    before, start, _, end, after = re.split(rf"(<!-- /?{part} -->)", (DOCS / page).read_text())
    (DOCS / page).write_text(f"{before}{start}\n{text}\n{end}{after}")
