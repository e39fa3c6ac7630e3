"""Wildcard patterns, in which `*` alone is special."""

import fnmatch

_LITERAL = str.maketrans({"?": "[?]", "[": "[[]"})


def fits(pattern: str, text: str | None) -> bool:
    """Whether `text` matches `pattern`. fnmatch makes an atomic group of each `*`, so no pattern backtracks."""
    if text is None or "*" not in pattern:
        return pattern == text
    if len(pattern) - pattern.count("*") > len(text):  # a huge pattern would be slow to compile
        return False
    return fnmatch.fnmatchcase(text, pattern.translate(_LITERAL))
