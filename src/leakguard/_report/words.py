"""Wording and escaping that every format shares."""

from collections.abc import Iterable


def plain(text: str) -> str:
    """Users' text on one line, with nothing that a terminal, an XML parser or a CI runner would act on."""
    if not text.isprintable():
        text = "".join(char if char.isprintable() else char.encode("unicode_escape").decode() for char in text)
    text = text.replace("##[", "#\\x23[")
    return text.replace(":", "\\x3a", 1) if text.lstrip().startswith("::") else text


def plural(noun: str) -> str:
    return noun + ("es" if noun.endswith("s") else "s")


def count(number: int, noun: str) -> str:
    return f"{number:,} {noun if number == 1 else plural(noun)}"


def listing(words: Iterable[str]) -> str:
    *others, last = words
    return f"{', '.join(others)} and {last}" if others else last
