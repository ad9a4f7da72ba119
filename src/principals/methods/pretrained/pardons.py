"""Patches that were flagged, and that a user has since called good."""

import torch
from torch import Tensor, nn

from principals.errors import PrincipalsError
from principals.methods.pretrained.bank import COMPONENTS, nearest

MAX_PATCHES = 30_000  # past this, searching them would take longer than the backbone does


class Pardons(nn.Module):
    """Unlike the bank, it keeps every component, so a patch is at no distance from itself."""

    patches: Tensor  # (N, width), whitened
    logits: Tensor  # (N,): how far each looked like a defect, beyond what is typical

    def __init__(self, width: int) -> None:
        super().__init__()
        self.register_buffer("patches", torch.zeros(0, width))
        self.register_buffer("logits", torch.zeros(0))

    def forward(self, white: Tensor) -> tuple[Tensor, Tensor]:
        """For each patch, its distance to the nearest of these, and that one's logit."""
        rows = white.flatten(0, 1)
        found = nearest(rows, self.patches)
        apart = (rows - self.patches[found]).square()
        # The bank stands at zero in the lesser components. So may a pardon, if that is nearer.
        rest = torch.minimum(apart[:, COMPONENTS:].sum(1), rows[:, COMPONENTS:].square().sum(1))
        distance = (apart[:, :COMPONENTS].sum(1) + rest + 1e-12).sqrt()
        return distance.view(white.shape[:2]), self.logits[found].view(white.shape[:2])

    def add(self, patches: Tensor, logits: Tensor) -> None:
        """Remember more patches."""
        if len(self.patches) + len(patches) > MAX_PATCHES:
            raise PrincipalsError(
                f"a model holds at most {MAX_PATCHES:,} patches from updates, and these pictures "
                "would pass that; fit again with them"
            )
        self.patches = torch.cat([self.patches, patches])
        self.logits = torch.cat([self.logits, logits.clamp(min=0)])
