"""Wildcard patterns, in which `*` alone is special (fnmatch also interprets `?` and `[`)."""


def fits(pattern: str, text: str | None) -> bool:
    """Whether `text` matches `pattern`. It never backtracks, so no pattern is slow."""
    if text is None:
        return False
    if "*" not in pattern:
        return pattern == text
    first, *middle, last = pattern.split("*")
    position, end = len(first), len(text) - len(last)
    if position > end or not text.startswith(first) or not text.endswith(last):
        return False
    for piece in middle:
        position = text.find(piece, position, end)
        if position < 0:
            return False
        position += len(piece)
    return True
