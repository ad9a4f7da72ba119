"""Gradient leaking (Li, Cheng, Su and Zhu, ECCV 2020).

Does a model look at the directions in which its data varies, or at directions that an attacker
gets for free?
"""

from principals.leaking.basis import Basis, fit_basis
from principals.leaking.classifier import Classifier
from principals.leaking.evaluation import evaluate
from principals.leaking.learning import Course, train
from principals.leaking.measurement import Leak, measure

__all__ = ["Basis", "Classifier", "Course", "Leak", "evaluate", "fit_basis", "measure", "train"]
