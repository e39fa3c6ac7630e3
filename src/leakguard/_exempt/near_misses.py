"""Points out an entry that was probably meant for a leak, and says what kept it from matching."""

import difflib
from collections.abc import Sequence

from leakguard._exempt.matching import covers, matches
from leakguard._model import Leak, Standing

_MOST = 50  # more than a report shows


def near_misses(leaks: Sequence[Leak], standings: Sequence[Standing]) -> dict[str, str]:
    unmatched = {leak.function: leak for leak in leaks if leak.exemption is None and not leak.exempt}
    found = {}
    for function, leak in list(unmatched.items())[:_MOST]:
        if hint := next(filter(None, (_hint(standing, leak) for standing in standings)), None):
            found[function] = hint
    return found


def _hint(standing: Standing, leak: Leak) -> str | None:
    entry, name = standing.entry, f"exemption {standing.number}"
    missed = [key for key, wanted in entry.matchers.items() if not matches(key, wanted, leak)]
    if not missed:
        if standing.status == "expired":
            return f"{name} would match, but it expired on {entry.expires}"
        if not covers(entry, leak.test_file):
            return f"{name} would match, but its paths do not cover {leak.test_file or 'a leak with no test'}"
        return None
    if len(missed) > 1:
        return None
    (key,) = missed
    wanted = entry.matchers[key]
    if key in ("kind", "daemon"):
        return f"{name} would match, but it says {key} = {str(wanted).lower()}"
    actual = {"created_by": leak._creator, "any_function": leak.function}.get(key) or getattr(leak, key, None)
    if standing.matched == 0 and isinstance(actual, str) and _resembles(str(wanted), actual):
        return f"{name} nearly matches: its {key} is {wanted}"
    return None


def _resembles(wanted: str, actual: str) -> bool:
    """A typo, or a function whose module has been renamed."""
    ours, theirs = wanted.split("."), actual.split(".")
    if ours[-1] == theirs[-1] and (len(ours) == 1 or ours[-2:] == theirs[-2:]):
        return True
    if ours[-1] == theirs[-1] and len(theirs) > 1 and ours[-2].islower() and theirs[-2].islower():
        return ours[-1] not in ("run", "main", "worker")  # a module's function, unless every module has one
    similarity = difflib.SequenceMatcher(None, wanted, actual)
    return similarity.real_quick_ratio() > 0.9 and similarity.quick_ratio() > 0.9 and similarity.ratio() > 0.9
