"""The papers' experiments as data, run as a resumable grid."""

from principals.bench.experiments import EXPERIMENTS, Scope
from principals.bench.runner import Plan

__all__ = ["EXPERIMENTS", "Plan", "Scope"]
