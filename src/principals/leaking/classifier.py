"""A classifier with a softmax (SCE) or Max-Mahalanobis (MMC) head, and its file."""

import math
from dataclasses import asdict, dataclass
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from principals.errors import PrincipalsError, one_of
from principals.leaking.networks import NETWORKS
from principals.nn import Frontend, NonLocalMeans, PrincipaLS
from principals.support import storage
from principals.support.runtime import Device, frozen, pick_device

FORMAT = 1
LOSSES = ("sce", "mmc")
LAYERS = ("none", "fd", "principals")
CENTRE_NORM, FEATURES = 10.0, 256
MAX_CLASSES, MAX_MMC_CLASSES, MAX_SIDE = 1 << 17, 1 << 14, 512


def simplex(classes: int, features: int) -> Tensor:
    """MMC's centres (Pang et al., ICLR 2020): equally long, and as far apart as can be.

    Row k of the Helmert matrix is orthogonal to the ones vector, so its columns are the corners
    of a regular simplex about the origin.
    """
    k, column = torch.arange(1, classes)[:, None], torch.arange(classes)
    helmert = ((column < k).float() - k * (column == k)) / (k * (k + 1)).sqrt()
    corners = helmert.T * CENTRE_NORM * math.sqrt(classes / (classes - 1))
    return F.pad(corners, (0, features - classes + 1))


def rival(logits: Tensor, labels: Tensor) -> Tensor:
    """The logits with the label's own at minus infinity."""
    return logits.scatter(1, labels[:, None], -torch.inf)


def own(logits: Tensor, labels: Tensor) -> Tensor:
    """Each image's logit for its label."""
    return logits.gather(1, labels[:, None])[:, 0]


def log_odds(logits: Tensor, labels: Tensor) -> Tensor:
    """Against the label. Cross-entropy is its softplus: the same gradient, but for saturation."""
    return rival(logits, labels).logsumexp(1) - own(logits, labels)


@dataclass(frozen=True)
class Design:
    """All that is needed to rebuild a classifier."""

    network: str
    loss: str
    classes: int
    channels: int
    height: int
    width: int
    layer: str = "none"  # after the last convolution
    k_v: int = 1

    def __post_init__(self) -> None:
        one_of("network", self.network, NETWORKS)
        one_of("layer", self.layer, LAYERS)
        most = MAX_MMC_CLASSES if one_of("loss", self.loss, LOSSES) == "mmc" else MAX_CLASSES
        if not 2 <= self.classes <= most:
            raise PrincipalsError(f"a classifier with this loss has 2 to {most} classes")
        if self.channels not in (1, 3) or not 8 <= min(self.size) <= max(self.size) <= MAX_SIDE:
            raise PrincipalsError(f"a classifier takes grey or RGB, 8 to {MAX_SIDE} pixels a side")

    @property
    def size(self) -> tuple[int, int]:
        """Height and width."""
        return self.height, self.width


class Classifier(nn.Module):
    """Floats in [0, 1] to logits. For MMC, a logit is minus the squared distance to a centre."""

    centres: Tensor | None

    def __init__(self, design: Design) -> None:
        super().__init__()
        self.design, self.frontend = design, Frontend(design.channels, design.size)
        self.history: dict[str, Any] = {}  # how it was trained, and alpha after each epoch
        self.trunk, wide = NETWORKS[design.network](design.channels, min(design.size))
        if design.layer == "fd":
            self.trunk.append(NonLocalMeans(wide))
        elif design.layer == "principals":
            with torch.no_grad(), frozen(self.trunk):
                positions = self.trunk(torch.zeros(1, design.channels, *design.size))[0, 0].numel()
            self.trunk.extend(
                [nn.Sigmoid(), PrincipaLS(wide, positions, design.k_v, min(8, positions))]
            )
        mmc, features = design.loss == "mmc", max(FEATURES, design.classes - 1)
        self.head = nn.Linear(wide, features if mmc else design.classes)
        centres = simplex(design.classes, features) if mmc else None
        self.register_buffer("centres", centres, persistent=False)

    def forward(self, x: Tensor) -> Tensor:
        x = (self.frontend(x) - 0.5).contiguous(memory_format=torch.channels_last)
        z: Tensor = self.head(self.trunk(x).mean((2, 3))).float()
        if self.centres is None:
            return z
        with torch.autocast(z.device.type, enabled=False):
            return 2 * z @ self.centres.T - z.square().sum(1, keepdim=True) - CENTRE_NORM**2

    def loss(self, logits: Tensor, labels: Tensor) -> Tensor:
        """Each image's training loss."""
        if self.centres is None:
            return F.softplus(log_odds(logits, labels))
        return -own(logits, labels) / 2

    def save(self, path: storage.PathLike) -> None:
        """Write one safetensors file, atomically."""
        storage.check_output(path, "classifier")
        meta = {"design": asdict(self.design), "history": self.history}
        storage.write_container(path, "classifier", FORMAT, meta, self.state_dict())

    @classmethod
    def load(cls, path: storage.PathLike, device: Device = "auto") -> Classifier:
        """Read what `save` wrote."""
        _, meta, tensors = storage.read_container(path, "classifier", FORMAT)
        with storage.blaming(path):
            classifier = cls(Design(**meta["design"]))
            classifier.load_state_dict(tensors)
            classifier.history = meta["history"]
        return classifier.eval().requires_grad_(False).to(pick_device(device))
