"""A base class for asyncio services whose ``start`` and ``stop`` are safe to call at any time."""

from leakguard.service._base import Service
from leakguard.service._lifecycle import State
from leakguard.service._main import run
from leakguard.service._timeouts import StopTimeout

__all__ = ["Service", "State", "StopTimeout", "run"]
