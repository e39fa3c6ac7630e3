"""Points out an entry that was probably meant for a leak, and says what kept it from matching."""

import difflib
import itertools
from collections.abc import Iterable, Sequence

from leakguard._exempt.matching import compared_with, covers, matches, signature_of
from leakguard._model import Leak, Standing

_MOST = 50  # more than a report describes


def unmatched(leaks: Iterable[Leak], standings: Sequence[Standing]) -> list[Leak]:
    """The leaks that no entry matches, one for each signature."""
    by_name = any("name" in standing.entry.matchers and not standing.matched for standing in standings)
    loose = (leak for leak in leaks if leak.exemption is None and not leak.exempt)
    return list({(signature_of(leak), by_name and leak.name): leak for leak in loose}.values())


def hints_by_function(leaks: Sequence[Leak], standings: Sequence[Standing]) -> dict[str, str]:
    by_function: dict[str, list[Leak]] = {}
    for leak in unmatched(leaks, standings):
        by_function.setdefault(leak.function, []).append(leak)
    found = {}
    for function, samples in itertools.islice(by_function.items(), _MOST):
        hints = (hint(standing, leak) for leak in samples[:3] for standing in standings)
        if first := next(filter(None, hints), None):
            found[function] = first
    return found


def hint(standing: Standing, leak: Leak) -> str | None:
    """Why the entry does not match the leak, if it nearly does."""
    entry, name = standing.entry, f"exemption {standing.number}"
    missed = {key: wanted for key, wanted in entry.matchers.items() if not matches(key, wanted, leak)}
    if not missed:
        if standing.status == "expired":
            return f"{name} would match, but it expired on {entry.expires}"
        if not covers(entry, leak.test_file):
            return f"{name} would match, but its paths do not cover {leak.test_file or 'a leak with no test'}"
        return None
    if missed.keys() <= {"kind", "daemon"}:
        said = " and ".join(f"{key} = {str(wanted).lower()}" for key, wanted in missed.items())
        return f"{name} would match, but it says {said}"
    texts = [(key, str(wanted), compared_with(key, leak)) for key, wanted in missed.items() if key != "daemon"]
    if not standing.matched and all(actual and _resembles(wanted, actual) for _, wanted, actual in texts):
        return f"{name} nearly matches: " + ", and ".join(f"its {key} is {wanted}" for key, wanted, _ in texts)
    return None


def _resembles(wanted: str, actual: str) -> bool:
    """A typo, or a function whose module has been renamed."""
    wanted = wanted.strip().removesuffix("()").replace("::", ".").replace(":", ".")
    ours, theirs = wanted.split("."), actual.split(".")
    if ours[-1] == theirs[-1] and (len(ours) == 1 or ours[-2:] == theirs[-2:]):
        return True
    if ours[-1] == theirs[-1] and len(theirs) > 1 and ours[-2].islower() and theirs[-2].islower():
        return ours[-1] not in ("run", "main", "worker")  # these names are too common to suggest a renamed module
    if len(set(wanted.lower()) ^ set(actual.lower())) > 4:  # most pairs end here, before the expensive comparison
        return False
    similarity = difflib.SequenceMatcher(None, wanted.lower(), actual.lower())
    return similarity.real_quick_ratio() > 0.9 and similarity.quick_ratio() > 0.9 and similarity.ratio() > 0.9
