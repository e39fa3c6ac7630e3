"""One exemption file, as the plugin, the command line and the monitor use it."""

import contextlib
import datetime
import os
from collections.abc import Iterator
from pathlib import Path
from typing import TYPE_CHECKING, Literal

from leakguard._exempt.verdict import decide
from leakguard._files import check_folder, is_code, locked
from leakguard._model import Entry, InputError, Record, Rules, Verdict

if TYPE_CHECKING:
    from leakguard._exempt.document import Document

DEFAULT_NAME = "exemptions.toml"
Action = Literal["baseline", "baseline-paths", "prune"]


def relative(path: Path, root: Path) -> str:
    try:
        return Path(os.path.relpath(path, root)).as_posix()
    except ValueError:  # on another drive
        return path.as_posix()


class Exemptions:
    def __init__(self, path: Path, folder: str, *, required: bool, root: Path | None = None) -> None:
        """`folder` is where the file lies, relative to `root`, which is by default the working folder."""
        self.path, self._folder, self._root = path, folder, root or Path()
        self.today = datetime.datetime.now(datetime.UTC).date()  # read before any test can freeze the clock
        self.entries: list[Entry] = []
        self._document: Document | None = None
        self._use(self._read(required=required))

    def decide(self, record: Record, rules: Rules) -> Verdict:
        return decide(record, self.entries, self.today, rules)

    def check_writable(self) -> None:
        """Fail before the run, not after it."""
        if is_code(self.path):
            raise InputError(f"{self.path}: not an exemption file; was the option's value left out?")
        with self._writing():
            check_folder(self.path)

    def update(self, action: Action, verdict: Verdict) -> tuple[Verdict, list[str]]:
        """Rewrite the file. Returns the verdict under the new one, and lines that say what changed."""
        from leakguard._exempt import changes, document, rewrite

        with self._writing(), locked(self.path):
            if action == "prune":  # this run cannot judge an entry that was added meanwhile, so that is refused below
                plan = changes.prune(verdict)
            else:
                if (on_disk := self._read()) != self._document:
                    self._use(on_disk)
                    verdict = self.decide(verdict.record, verdict.rules)
                plan = changes.baseline(verdict, self.today, with_paths=action == "baseline-paths")
                plan = plan._replace(add=[self._as_typed(entry) for entry in plan.add])
            if plan.edits:
                rewritten = rewrite.rewrite(self._document or document.Document(self.path), plan)
                rewritten.write(self._check_unchanged)
                self._use(rewritten)
        did = "rewrote" if plan.edits else "changed nothing in"
        heading = f"leakguard: {action.partition('-')[0]} {did} {self.path.name}"
        return self.decide(verdict.record, verdict.rules), [heading, *(f"  {note}" for note in plan.notes)]

    def _read(self, *, required: bool = False) -> "Document | None":
        if not required and not os.path.lexists(self.path):
            return None
        from leakguard._exempt.document import Document

        return Document.read(self.path)

    def _use(self, document: "Document | None") -> None:
        self._document, self.entries = document, []
        if document is not None:
            from leakguard._exempt.entries import parse

            self.entries = parse(document, self._folder)
        if self._folder.startswith(".."):  # its paths leave the root, and may come back in by the root's own name
            self.entries = [self._from(self._root, entry) for entry in self.entries]

    def _as_typed(self, entry: Entry) -> Entry:
        return self._from(self._root / self._folder, entry)

    def _from(self, start: Path, entry: Entry) -> Entry:
        return entry._replace(paths=tuple(relative(self._root / path, start) for path in entry.paths))

    def _check_unchanged(self) -> None:
        """An editor takes no lock, and nor does a run in another container."""
        if self._read() != self._document:
            raise InputError(f"{self.path}: it changed during the run, so it was left alone; run again")

    @contextlib.contextmanager
    def _writing(self) -> Iterator[None]:
        try:
            yield
        except OSError as error:
            cause = error.strerror or error
            raise InputError(f"{self.path}: cannot write it, so it was left alone: {cause}") from None
