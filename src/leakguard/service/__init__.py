"""A base class for asyncio services whose ``start`` and ``stop`` are safe to call at any time."""

from leakguard.service._base import Service
from leakguard.service._lifecycle import State

__all__ = ["Service", "State"]
