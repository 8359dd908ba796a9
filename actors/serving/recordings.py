"""Reads a file of real observations, which has the JSON of a request to `/v1/act` on each line."""

from pathlib import Path

from repertory.actors.serving.calls import CallReader
from repertory.actors.serving.encodings import JSON, Refusal
from repertory.core.data.columns import Columns
from repertory.core.data.policy_spaces import Spaces
from repertory.core.errors import UsageError

_FEWEST = 100


def read_recording(path: Path, spaces: Spaces) -> list[list[Columns]]:
    """Returns what one agent saw at each step of each episode. Lines without an `episode` make up one."""
    reader = CallReader({"": spaces.for_acting()}, by_agent=False)
    episodes: dict[str, list[Columns]] = {}
    with path.open(encoding="utf-8-sig", errors="replace") as file:
        for number, line in enumerate(file, 1):
            if not line.strip():
                continue
            try:
                body = JSON.parsed(line.encode())
                if not isinstance(body, dict):
                    raise Refusal(422, None, 'it should be an object, such as {"observation": ...}')
                seen = {key: body[key] for key in ("observation", "mask") if key in body}
                episodes.setdefault(str(body.get("episode")), []).append(
                    reader.read("act", seen, JSON).seen[""]
                )
            except Refusal as refusal:
                raise UsageError(f"{path}:{number}: {refusal}") from None
    if (count := sum(map(len, episodes.values()))) < _FEWEST:
        raise UsageError(
            f"{path} has {count} observations; it needs at least {_FEWEST}, and thousands are better"
        )
    return list(episodes.values())
