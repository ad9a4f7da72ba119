"""Audit a detector that is not ours: nearest neighbours on pretrained features, as in PatchCore.

python examples/audit_patchcore.py path/to/mvtec/bottle
"""

import sys
from pathlib import Path

import numpy as np
import torch
import torch.nn.functional as F
from PIL import Image
from transformers import AutoModel

import principals

MEAN = torch.tensor([0.485, 0.456, 0.406]).view(3, 1, 1)
DEVIATION = torch.tensor([0.229, 0.224, 0.225]).view(3, 1, 1)


class NearestPatch(torch.nn.Module):
    """Scores an image by how far its strangest patch is from every remembered good patch."""

    def __init__(self, good, backbone="microsoft/resnet-50", side=224, memory=8000):
        super().__init__()
        net = AutoModel.from_pretrained(backbone).eval().requires_grad_(False)
        self.stem, self.stages, self.side = net.embedder, net.encoder.stages[:3], side
        generator, each = torch.Generator().manual_seed(0), -(-memory // len(good))
        with torch.no_grad():
            found = (self.patches(image[None])[0] for image in good)
            kept = [rows[torch.randperm(len(rows), generator=generator)[:each]] for rows in found]
        self.register_buffer("memory", torch.cat(kept))

    def patches(self, x):
        """(B, patches, features). Resizing is in here, so the budget is on the stored pixels."""
        x = F.interpolate(x, (self.side, self.side), mode="bilinear", antialias=True)
        fine = self.stages[1](self.stages[0](self.stem((x - MEAN) / DEVIATION)))
        coarse = F.interpolate(self.stages[2](fine), fine.shape[2:])
        return F.avg_pool2d(torch.cat([fine, coarse], 1), 3, 1, 1).flatten(2).mT

    def forward(self, x):
        patches = self.patches(x)
        with torch.no_grad():
            nearest = torch.stack([torch.cdist(own, self.memory).argmin(1) for own in patches])
        return (patches - self.memory[nearest]).norm(dim=2).amax(1)


def read(folder):
    pixels = (np.array(Image.open(path).convert("RGB")) for path in sorted(folder.glob("*.png")))
    return [torch.tensor(image).permute(2, 0, 1) / 255 for image in pixels]


def main(category, **settings):
    detector = NearestPatch(read(Path(category) / "train/good"), **settings)
    audit = principals.audit(detector, category, eps="2/255", attacks=["pgd"], steps=10)
    print(f"AUROC: clean {audit.auroc.clean:.3f}, attacked {audit.auroc.attacked:.3f}")
    return audit


if __name__ == "__main__":
    main(sys.argv[1])
