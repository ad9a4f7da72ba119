"""The worst case of a scorer over attacks and bounds."""

from principals.auditing.result import Audit, Figures
from principals.auditing.run import audit

__all__ = ["Audit", "Figures", "audit"]
