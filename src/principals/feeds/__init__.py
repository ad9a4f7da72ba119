"""Verdicts on input that keeps arriving: a camera, a watched folder, or a pipe of paths.

Each function yields what `Model.verdicts` yields, and passes its other options on to that.
"""

from principals.feeds.cameras import camera
from principals.feeds.listings import listed
from principals.feeds.watching import watch

__all__ = ["camera", "listed", "watch"]
