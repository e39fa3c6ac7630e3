"""One exemption file, as the plugin and the command line use it."""

import datetime
import os
from pathlib import Path
from typing import Literal

from leakguard._exempt.verdict import decide
from leakguard._model import Entry, InputError, Record, Rules, Verdict

DEFAULT_NAME = "exemptions.toml"


def relative(path: Path, root: Path) -> str:
    try:
        return Path(os.path.relpath(path, root)).as_posix()
    except ValueError:  # on another drive
        return path.as_posix()


class Exemptions:
    def __init__(self, path: Path, folder: str, *, required: bool) -> None:
        """`folder` is where the file lies, relative to the project's root."""
        self.path, self._folder = path, folder
        self.today = datetime.datetime.now(datetime.UTC).date()  # read before any test can freeze the clock
        self.entries: list[Entry] = []
        self._document = None
        if required or os.path.lexists(path):
            from leakguard._exempt import document, entries

            self._document = document.Document.read(path)
            self.entries = entries.parse(self._document, folder)

    def decide(self, record: Record, rules: Rules) -> Verdict:
        return decide(record, self.entries, self.today, rules)

    def update(self, action: Literal["baseline", "prune"], verdict: Verdict) -> tuple[Verdict, list[str]]:
        """Rewrite the file. Returns the verdict under the new one, and lines that say what changed."""
        from leakguard._exempt import changes, document, entries, rewrite

        plan = changes.baseline(verdict, self.today) if action == "baseline" else changes.prune(verdict)
        if plan.edits:
            on_disk = document.Document.read(self.path) if os.path.lexists(self.path) else None
            if on_disk != self._document:
                raise InputError(f"{self.path}: it changed during the run, so it was left alone; run again")
            self._document = rewrite.rewrite(on_disk or document.Document(self.path), plan)
            try:
                self._document.write()
            except OSError as error:
                raise InputError(f"{self.path}: cannot write it, so it was left alone: {error.strerror}") from None
            self.entries = entries.parse(self._document, self._folder)
        heading = f"leakguard: {action} {'rewrote' if plan.edits else 'changed nothing in'} {self.path.name}"
        return self.decide(verdict.record, verdict.rules), [heading, *(f"  {note}" for note in plan.notes)]
