"""Every method, behind two functions: `build` a scorer, and `train` one."""

from principals.methods import certified, reconstruction
from principals.methods.certified.scorer import Certified
from principals.methods.defences import DEFENCES
from principals.methods.detectors import DETECTORS
from principals.methods.spec import Lesson, Spec
from principals.nn.scorer import Reconstruction, Scorer
from principals.runtime import seeded

__all__ = ["DEFENCES", "METHODS", "Lesson", "Spec", "build", "default_width", "train"]

METHODS = ("certified", "principals", *DETECTORS)


def default_width(method: str, preset: str) -> int:
    """Channels after the first convolution."""
    return certified.WIDTH if method == "certified" else reconstruction.RECIPES[preset].width


def build(spec: Spec) -> Scorer:
    """An untrained scorer."""
    return certified.build(spec) if spec.method == "certified" else reconstruction.build(spec)


def train(spec: Spec, lesson: Lesson, seed: int) -> Scorer:
    """A trained scorer, in evaluation mode and with its weights fixed."""
    device = lesson.images.device
    with seeded(seed, device):
        scorer = build(spec).to(device)
        if scorer.frontend.keep is not None and lesson.keep is not None:
            scorer.frontend.keep.copy_(lesson.keep)
        if isinstance(scorer, Certified):
            certified.train(scorer, spec, lesson)
        elif isinstance(scorer, Reconstruction):
            reconstruction.train(scorer, spec, lesson)
    return scorer.eval().requires_grad_(False)
