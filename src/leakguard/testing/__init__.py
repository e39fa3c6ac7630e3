"""Test aids for services."""

from leakguard.testing._check import check_service

__all__ = ["check_service"]
