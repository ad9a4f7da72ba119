"""A model as a scikit-learn estimator, with that library's signs: lower is more anomalous."""

import math
import os
from collections.abc import Mapping, Sequence
from numbers import Integral
from typing import Any, Self

import numpy as np
from numpy.typing import NDArray
from PIL import Image
from sklearn.base import BaseEstimator, OutlierMixin
from sklearn.utils import check_random_state
from sklearn.utils.validation import check_is_fitted, validate_data
from torch import Tensor

from principals import fitting
from principals.data.discovery import Data
from principals.errors import PrincipalsError
from principals.support.options import Size
from principals.support.runtime import Device


class NoveltyDetector(OutlierMixin, BaseEstimator):  # type: ignore[misc]
    """Learns from good pictures, and predicts 1 for a normal picture and -1 for an anomaly.

    `X` is an array of images, a list of images or paths, a folder or, with `image_shape`, flat
    rows. `options` holds any further arguments of `principals.fit`, and `random_state` gives its
    seed. The other parameters are those of `principals.fit`. The fitted model is `model_`.
    """

    def __init__(
        self,
        method: str | None = None,
        *,
        false_alarms: float = 0.01,
        eps: float | str | None = None,
        size: Size | None = None,
        steps: int | None = None,
        image_shape: Sequence[int] | None = None,
        options: Mapping[str, Any] | None = None,
        random_state: int | np.random.RandomState | None = 0,
        device: Device = "auto",
    ) -> None:
        self.method = method
        self.false_alarms = false_alarms
        self.eps = eps
        self.size = size
        self.steps = steps
        self.image_shape = image_shape
        self.options = options
        self.random_state = random_state
        self.device = device

    def fit(self, X: Data, y: object = None) -> Self:
        """Learn from `X`, which should hold good pictures only. `y` is ignored."""
        names = ("method", "false_alarms", "eps", "size", "steps", "device")
        settings, options = {name: getattr(self, name) for name in names}, self.options or {}
        settings["seed"] = self._seed()
        if twice := settings.keys() & options.keys():
            raise PrincipalsError(f"`options` cannot hold {min(twice)}, which has a parameter")
        self.model_ = fitting.fit(self._pictures(X, reset=True), **settings, **options)
        return self

    @property
    def offset_(self) -> float:
        """The model's threshold, negated."""
        check_is_fitted(self)
        return -self.model_.threshold

    def score_samples(self, X: Data) -> NDArray[np.float64]:
        """The model's scores, negated."""
        check_is_fitted(self)
        return -self.model_.score(self._pictures(X)).astype(np.float64)

    def decision_function(self, X: Data) -> NDArray[np.float64]:
        """Negative for an anomaly."""
        return self.score_samples(X) - self.offset_

    def predict(self, X: Data) -> NDArray[np.int_]:
        """1 for a normal picture and -1 for an anomaly."""
        check_is_fitted(self)
        return np.where(self.model_.predict(self._pictures(X)), -1, 1)

    def __sklearn_is_fitted__(self) -> bool:
        return hasattr(self, "model_")

    def __sklearn_tags__(self) -> Any:
        tags = super().__sklearn_tags__()
        tags.input_tags.two_d_array = self.image_shape is not None
        tags.input_tags.three_d_array = tags.input_tags.string = True
        return tags

    def _seed(self) -> int:
        if isinstance(self.random_state, Integral):
            return int(self.random_state)
        return int(check_random_state(self.random_state).randint(2**31 - 1))

    def _pictures(self, X: Data, reset: bool = False) -> Data:
        """A list with one picture for each sample, so that no axis is mistaken for another."""
        if isinstance(X, str | os.PathLike):
            return X
        if isinstance(X, list | tuple | Tensor) and len(X) and _is_picture(X[0]):
            return list(X)
        if (array := np.asarray(X)).size and _is_picture(array.flat[0]):
            return array.ravel().tolist()  # a column of paths
        if array.ndim > 2:
            return self._unstacked(array, reset)
        if self.image_shape is None:
            raise PrincipalsError(
                f"an array of shape {array.shape} is not a batch of images; for flat rows, "
                "give image_shape, such as (28, 28)"
            )
        rows, shape = validate_data(self, X, reset=reset), tuple(self.image_shape)
        if len(shape) not in (2, 3) or math.prod(shape) != rows.shape[1]:
            raise PrincipalsError(f"rows of {rows.shape[1]} values are not images of shape {shape}")
        return self._unstacked(rows.reshape(-1, *shape), reset)

    def _unstacked(self, images: NDArray[Any], reset: bool) -> list[NDArray[Any]]:
        """Tables hold 64-bit integers, which do not say where white is. Most are 8-bit pixels."""
        if images.dtype == np.int64 and images.size:
            is_deep = not reset and self.model_.input_spec.levels is not None
            are_bytes = images.min() >= 0 and images.max() <= 255 and not is_deep
            images = images.astype(np.uint8 if are_bytes else np.float32)
        return list(images)


def _is_picture(sample: Any) -> bool:
    """Whether one sample is a whole picture, and not a flat row or a number."""
    if isinstance(sample, np.ndarray | Tensor):
        return sample.ndim > 1
    return isinstance(sample, str | bytes | os.PathLike | Image.Image)
