"""The certified detector: a small network, trained so that its interval bounds come out tight.

It learns to tell good pictures from synthetic anomalies, and never sees a real anomaly unless the
user supplies some. Each kind of data has a recipe, which supplies the scorer's parts.
"""

from principals.methods.certified.method import RECIPES, Certified

__all__ = ["RECIPES", "Certified"]
