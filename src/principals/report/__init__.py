"""Figures and pages, from result records."""

from principals.report.page import write_report

__all__ = ["write_report"]
