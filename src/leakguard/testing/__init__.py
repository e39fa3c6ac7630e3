"""Test aids for services."""

from leakguard.testing._check import check_service
from leakguard.testing._growth import check_growth

__all__ = ["check_growth", "check_service"]
