"""How well scores separate normal from anomalous. A higher score is more anomalous."""

import numpy as np
from numpy.typing import ArrayLike, NDArray
from sklearn.metrics import roc_auc_score, roc_curve


def auroc(anomalous: ArrayLike, scores: ArrayLike) -> float:
    """The chance that an anomaly outscores a normal image, with ties counting one half."""
    return float(roc_auc_score(anomalous, scores))


def roc(anomalous: ArrayLike, scores: ArrayLike) -> tuple[NDArray[np.float64], NDArray[np.float64]]:
    """False-alarm and detection rates at every threshold."""
    false_alarms, detections, _ = roc_curve(anomalous, scores)
    return false_alarms, detections


def fpr_at_95_tpr(anomalous: ArrayLike, scores: ArrayLike) -> float:
    """The share of anomalies passed when 95% of normal images pass: normal is the positive."""
    passed_bad, passed_good, _ = roc_curve(
        ~np.asarray(anomalous, bool), -np.asarray(scores), drop_intermediate=False
    )
    return float(passed_bad[np.searchsorted(passed_good, 0.95)])
