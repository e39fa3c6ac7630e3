"""Picks the line of a stack that the user should look at."""

from collections.abc import Sequence
from types import CodeType, FrameType

from leakguard._core.frames import OwnCode
from leakguard._cpython import names
from leakguard._cpython.places import USER, Place, module_of, role

_PLUMBING, _LIBRARY, _OWN = range(3)
_MOST_CODES = 20_000  # a program may compile code for ever


class LinePicker:
    """The innermost line of own code; or else of a library's; or else the innermost of all."""

    def __init__(self, own: OwnCode) -> None:
        self._own = own
        self._ranks: dict[int, tuple[CodeType, int]] = {}  # holding the code keeps its id unique

    def is_own(self, place: Place) -> bool:
        return self._rank(place.code, place.module) == _OWN

    def of_places(self, stack: Sequence[Place]) -> Place | None:
        """A stack is outermost first."""
        return max(reversed(stack), key=lambda place: self._rank(place.code, place.module), default=None)

    def of_frames(self, stack: Sequence[FrameType]) -> FrameType | None:
        return max(reversed(stack), key=lambda frame: self._rank(frame.f_code, module_of(frame)), default=None)

    def of_coroutine(self, coroutine: object) -> FrameType | None:
        """Asking a coroutine for its frame allocates one, so only the chosen coroutine is asked."""
        best, highest = None, _PLUMBING
        for each in names.await_chain(coroutine):
            if (known := self._ranks.get(id(names.code_of(each)))) is not None:
                rank = known[1]
            elif (frame := names.frame_of(each)) is not None:
                rank = self._rank(frame.f_code, module_of(frame))
            else:
                continue
            if rank >= highest:
                best, highest = each, rank
        return None if best is None else names.frame_of(best)

    def _rank(self, code: CodeType, module: str) -> int:
        if (known := self._ranks.get(id(code))) is None:
            if len(self._ranks) > _MOST_CODES:
                self._ranks.clear()
            file = code.co_filename
            rank = _PLUMBING if role(file, module) != USER else _OWN if self._own.holds(file) else _LIBRARY
            known = self._ranks[id(code)] = code, rank
        return known[1]
