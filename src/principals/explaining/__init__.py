"""Why a picture was flagged, and where. Nothing here moves a score."""

from principals.explaining.conditions import Conditions
from principals.explaining.explainer import Explainer

__all__ = ["Conditions", "Explainer"]
