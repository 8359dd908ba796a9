"""Text from users' code, which may be of any length and need not be valid Unicode."""

_LONGEST_LINE, _LONGEST = 2000, 7000


def encodable(text: str) -> str:
    """With escapes in place of the surrogates that stand for bytes of another encoding."""
    return text.encode(errors="backslashreplace").decode()


def shortened(text: str, most: int) -> str:
    """Its two ends."""
    if len(text) <= most:
        return text
    kept = (most - 50) // 2
    return f"{text[:kept]} [... {len(text) - 2 * kept:,} characters ...] {text[-kept:]}"


def clipped(text: str) -> str:
    """Fit to be sent, shown and logged. Lines are cut first, so that a traceback keeps its frames."""
    lines = (shortened(line, _LONGEST_LINE) for line in encodable(text).split("\n"))
    return shortened("\n".join(lines), _LONGEST)
