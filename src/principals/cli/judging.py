"""What `score` and `serve` share: the options that shape a verdict, and running until stopped."""

import gc
import math
import signal
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

from typer import Option

from principals.errors import PrincipalsError

if TYPE_CHECKING:
    from principals.model import Model

Threshold = Annotated[
    float | None, Option(metavar="T", help="Flag scores above this, not the model's threshold.")
]
MinArea = Annotated[int, Option(metavar="PIXELS", min=0, help="Drop regions smaller than this.")]


def load_model(path: Path, device: str, threshold: float | None) -> Model:
    """The model, with the user's threshold if there is one. Its file is not changed."""
    if threshold is not None and not math.isfinite(threshold):
        raise PrincipalsError(f"the threshold must be a finite number, not {threshold}")
    from principals.model import load

    model = load(path, device)
    if threshold is not None:
        model.threshold = threshold
    return model


@contextmanager
def until_stopped() -> Iterator[None]:
    """For work with no end of its own: SIGTERM unwinds it as Ctrl-C does, but is no error."""
    terminated = False

    def stop(*_: object) -> None:
        nonlocal terminated
        terminated = True
        raise KeyboardInterrupt

    # A short command hardly collects garbage. This one must, but need not look at what is loaded.
    earlier, thresholds = signal.signal(signal.SIGTERM, stop), gc.get_threshold()
    gc.freeze()
    gc.set_threshold(2000)  # Python's default
    try:
        yield
    except KeyboardInterrupt:
        if not terminated:
            raise
    finally:
        signal.signal(signal.SIGTERM, earlier)
        gc.set_threshold(*thresholds)
        gc.unfreeze()
