"""The certified detector: a small network, trained so that its interval bounds come out tight.

It learns to tell good pictures from spoiled copies of them, and never sees a real anomaly unless
the user supplies some. How pictures are spoiled depends on the kind of data.
"""

from principals.methods.certified.learning import RECIPES, WIDTH, build, train
from principals.methods.certified.video import LAGS, windows

__all__ = ["LAGS", "RECIPES", "WIDTH", "build", "train", "windows"]
