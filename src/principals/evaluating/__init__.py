"""How good a model is on labelled data, when nobody attacks it."""

from principals.evaluating.result import Evaluation
from principals.evaluating.run import evaluate

__all__ = ["Evaluation", "evaluate"]
