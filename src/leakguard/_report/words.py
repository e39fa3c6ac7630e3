"""Wording and escaping that every format shares."""

from collections.abc import Collection, Iterable

from leakguard._model import KINDS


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


def watched(kinds: Collection[str]) -> str:
    return listing([_in_the_plural(kind) for kind in KINDS if kind in kinds] or ["nothing"])


def _in_the_plural(kind: str) -> str:
    """A kind's name is a noun, or else it describes one: "unawaited coroutines"."""
    noun = KINDS[kind].noun
    return plural(noun if noun == kind else f"{kind} {noun}")
