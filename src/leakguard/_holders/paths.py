"""The tree of paths that a walk makes. All the items of a container share one path, which ends in `[…]`."""

import types
from collections.abc import Iterator

from leakguard._cpython.names import frame_of, is_coroutine
from leakguard._cpython.places import variables
from leakguard._holders.hooks import LOCALS

ITEMS = "[…]"
# Items whose number has a reason to stop rising: a declared bound, or weak keys that something else keeps alive.
BOUNDED_ITEMS, WEAK_ITEMS = "[…bounded]", "[…weak]"
_ITEM_LABELS = (ITEMS, BOUNDED_ITEMS, WEAK_ITEMS)
_LONGEST_LINK = 6  # labels from one link of a chain to the next
_DEEPEST = 60


class Trail:
    """One path from a root, with the objects that are reached by no shorter one."""

    __slots__ = ("bound", "children", "depth", "label", "link", "objects", "parent", "size")

    def __init__(self, parent: "Trail | None", label: str) -> None:
        self.parent, self.label = parent, label
        self.depth: int = 0 if parent is None else parent.depth + 1
        self.children: dict[str, Trail] = {}
        self.objects: list[object] = []
        self.size = 0  # for items: how many there are, also those that were not followed
        self.bound = 0  # the `maxsize` that the objects' owner declares
        self.link = 0  # if it stands for all further links of a chain: the number of labels in one link

    def child(self, label: str, thing: object = None) -> "Trail":
        """A chain such as `.next.next.next` is folded onto its second link, so that it has a size like a container."""
        if (child := self.children.get(label)) is None:
            child = self.children[label] = self._fold(label, thing) or Trail(self, label)
        return child

    def _fold(self, label: str, thing: object) -> "Trail | None":
        ancestor: Trail | None = self
        while ancestor is not None and ancestor.label != label:
            ancestor = ancestor.parent
        if ancestor is None:
            return None
        if self.depth >= _DEEPEST:
            self.link = 1
            return self
        line = self.lineage()[-3 * _LONGEST_LINK :]
        labels = [*(each.label for each in line), label]
        for length in range(1, len(labels) // 3 + 1):
            link = labels[-length:]
            if labels[-3 * length :] == link * 3 and set(link) != {ITEMS}:
                second = line[-length]
                # Layers of middleware, as in `.app.app.app`, are of different classes.
                if second.is_items or any(type(each) is type(thing) for each in second.objects[:1]):
                    second.link = length
                    return second
        return None

    def lineage(self) -> list["Trail"]:
        """From its root down to itself."""
        line, trail = [self], self
        while trail.parent is not None:
            line.append(trail := trail.parent)
        return line[::-1]

    def subtree(self) -> Iterator["Trail"]:
        """It and all that lie beyond it, the nearest first."""
        queue = [self]
        for trail in queue:
            yield trail
            queue += [child for child in trail.children.values() if child.parent is trail]

    @property
    def is_items(self) -> bool:
        return self.label in _ITEM_LABELS

    @property
    def count(self) -> int:
        return self.size if self.is_items else len(self.objects)

    @property
    def key(self) -> str:
        """Names it from one walk to the next."""
        return "".join(trail.label for trail in self.lineage())

    @property
    def holder(self) -> "Trail":
        """The container of these items, the head of this chain, or else itself."""
        line = self.lineage()
        return line[max(len(line) - 1 - (2 * self.link or self.is_items), 0)]

    def spell(self, *, names_variables: bool = True) -> str:
        """The path as users read it. Name the variables of frames only for a report, since that reads `f_locals`."""
        return "".join(trail._spell_label(names_variables) for trail in self.lineage())

    def _spell_label(self, names_variables: bool) -> str:
        if self.is_items:
            return ITEMS
        if self.parent is None or not self.label.removeprefix(LOCALS).isdigit():
            return self.label
        if self.objects and is_coroutine(self.objects[0]):
            return ".cr_await"
        ours = set(map(id, self.objects))
        for owner in self.parent.objects[:10] if names_variables else ():
            frame = frame_of(owner) if is_coroutine(owner) else owner
            for name, value in list(variables(frame).items()) if type(frame) is types.FrameType else ():
                if id(value) in ours:
                    return LOCALS + name
        return f"{LOCALS}…"
