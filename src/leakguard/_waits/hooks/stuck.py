"""The kind `task` still imports the proof from here."""

from leakguard._waits.stuck import stuck

__all__ = ["stuck"]
