"""Figures and pages, from result records."""

from principals.auditing import Audit
from principals.evaluating import Evaluation
from principals.report.audit import write_audit
from principals.report.evaluation import write_evaluation
from principals.support.storage import PathLike

__all__ = ["write_report"]


def write_report(result: Audit | Evaluation, path: PathLike) -> None:
    """Write an audit or an evaluation as one self-contained HTML page."""
    if isinstance(result, Evaluation):
        write_evaluation(result, path)
    else:
        write_audit(result, path)
