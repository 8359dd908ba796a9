"""`make docs`: writes the schema, and the manual's tables of settings, from the settings' declarations."""

import json
import re
from pathlib import Path

from core import algorithms
from core.config import reference
from core.config.explain import section_of
from core.config.schedule import Schedule
from core.config.sections import ROLE_KEYS, Config, Policy

DOCS = Path(__file__).parent
_TABLE = re.compile(r"(<!-- settings (\w+) -->\n).*?(<!-- /settings -->)", re.DOTALL)


def _table(name: str) -> str:
    if name in algorithms.NAMES:
        return reference.algorithm_table(name)
    if name == "top":
        return reference.table(Config, nested=False)
    if name == "policies":
        return reference.table(Policy, list(ROLE_KEYS))
    return reference.table(Schedule if name == "schedule" else section_of(Config, name) or Config)


def generated() -> dict[Path, str]:
    """What each file should hold."""
    pages = {
        page: _TABLE.sub(lambda m: f"{m[1]}{_table(m[2])}\n{m[3]}", page.read_text())
        for page in DOCS.rglob("*.md")
    }
    return pages | {
        DOCS.parent / "configs/schema.json": json.dumps(reference.schema(), separators=(",", ":")) + "\n"
    }


if __name__ == "__main__":
    for path, text in generated().items():
        path.write_text(text)
