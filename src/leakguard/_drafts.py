"""The exemption that would excuse a leak: what reports offer to paste, and what a baseline writes."""

from collections.abc import Iterable
from typing import NamedTuple

from leakguard._model import TRIAL_KINDS, Entry, Frame, Leak, Passing, Record, alike


class Subject(NamedTuple):
    """The matchers of one drafted entry. It holds no line number, so it survives edits."""

    function: str
    kind: str
    created_by: str | None = None
    origin: str | None = None
    top_function: str | None = None
    any_function: str | None = None

    @classmethod
    def of(cls, leak: Leak) -> "Subject":
        # `asyncio.sleep`, an idle pool worker or a client's class does not identify a leak, so the creator is added.
        info, creator = leak._info, leak._creator
        subject = cls(leak.function, leak.kind, creator if leak.generic or info.start else None)
        if info.start and leak.origin and leak.origin.function != creator:
            return subject._replace(origin=leak.origin.function)
        if info.at and (place := leak._place):
            if place.function == leak.top_function:
                return subject._replace(top_function=place.function)
            # The library frame that it was caught in varies from run to run. The project's call of it does not.
            return subject._replace(any_function=place.function)
        return subject

    def covers(self, passing: Passing) -> bool:
        same = (passing.function, passing.kind) == (self.function, self.kind)
        return same and self.created_by in (None, passing.created_by)


def draft(leaks: list[Leak], record: Record) -> Entry:
    """An entry for leaks that share a subject."""
    subject = Subject.of(leaks[0])
    matchers = {key: _printable(value, "*") for key, value in subject._asdict().items() if value is not None}
    if subject.kind in TRIAL_KINDS:
        is_repeated = subject.kind == "cancellation" and record.repeated
        return Entry(matchers, f"Found by a {subject.kind} trial.", max=len(leaks), repeated=is_repeated)
    sites = sorted({_describe(site) for site in {run[0].origin or run[0].created_by for run in alike(leaks)} if site})
    verb = (leaks[0]._info.start or "started").split()[0].capitalize()
    reason = f"{verb} by the test runner, or by code that left no line."
    if sites:
        reason = f"{verb} by {', '.join(sites[:2])}{' and others' if sites[2:] else ''}."
    if any(map(subject.covers, record.passing)):
        if not any(map(_is_unspecific, leaks)):
            reason += " No max: some instances ended by themselves, so the count depends on the machine's speed."
            return Entry(matchers=matchers, reason=reason)
        reason += " Some instances ended by themselves, so a slower machine may need a higher max."
    return Entry(matchers=matchers, reason=reason, max=len(leaks))


def _is_unspecific(leak: Leak) -> bool:
    """With no `max`, an entry for such a function would excuse leaks that have nothing to do with today's."""
    in_library = any(frame.function == leak.function and not frame._in_project for frame in leak.stack)
    return leak.generic or in_library or leak._info.start is not None


def _describe(site: Frame) -> str:
    """The file is committed, so it names no path that only this machine has."""
    return f"{site.function} ({site.file})" if site._in_project else site.function


def by_subject(leaks: Iterable[Leak]) -> dict[Subject, list[Leak]]:
    """The leaks that need an entry, by subject, narrower subjects of a function first.

    An entry comes before the built-in list, so what that list excuses is counted in with its overflow.
    """
    subjects: dict[Subject, list[Leak]] = {}
    for run in alike(leaks):
        if run[0].exemption is None and not run[0].allowed:
            subjects.setdefault(Subject.of(run[0]), []).extend(run)
    needed = (subject for subject, members in subjects.items() if not all(leak.exempt for leak in members))
    order = sorted(needed, key=lambda subject: [(value is None, value) for value in subject])
    return {subject: subjects[subject] for subject in order}


def as_toml(entry: Entry) -> list[str]:
    """A drafted entry's `key = value` pairs. Only a list of several paths spans lines."""
    pairs = [f"{key} = {_quote(str(value))}" for key, value in entry.matchers.items()]
    if entry.max is not None:
        pairs.append(f"max = {entry.max}")
    if entry.repeated:
        pairs.append("repeated = true")
    if paths := [_quote(_printable(path, "*")) for path in entry.paths]:
        listed = "".join(f"\n  {path}," for path in paths) + "\n" if paths[1:] else paths[0]
        pairs.append(f"paths = [{listed}]")
    return [*pairs, f"reason = {_quote(_printable(entry.reason, '?'))}"]


def _printable(text: str, mark: str) -> str:
    """`mark` replaces what TOML cannot hold (surrogates) or a terminal or CI runner would act on."""
    return "".join(char if char.isprintable() else mark for char in text).replace("##[", f"#{mark}[")


def _quote(text: str) -> str:
    import tomlkit  # slow to import, and most runs draft nothing

    return tomlkit.string(text).as_string()
