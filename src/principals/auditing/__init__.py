"""The worst case of a scorer over attacks and bounds."""

from principals.auditing.figures import Figures
from principals.auditing.result import Audit
from principals.auditing.run import audit

__all__ = ["Audit", "Figures", "audit"]
