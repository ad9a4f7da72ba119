"""Vector quantisation (van den Oord et al., NeurIPS 2017)."""

import torch
from torch import Tensor, nn


def straight_through(forward: Tensor, backward: Tensor) -> Tensor:
    """The value of `forward` with the gradient of `backward`: BPDA (Athalye et al., 2018)."""
    return forward.detach() + (backward - backward.detach())


class VectorQuantiser(nn.Module):
    """Replaces each position's vector by the nearest entry of a moving-average codebook."""

    codebook: Tensor
    usage: Tensor  # each entry's recent share of the vectors; near zero for a collapsed one

    def __init__(self, channels: int, entries: int, decay: float = 0.99) -> None:
        super().__init__()
        self.decay = decay
        self.register_buffer("codebook", torch.zeros(entries, channels))
        self.register_buffer("usage", torch.zeros(entries))

    def forward(self, z: Tensor) -> Tensor:
        with torch.autocast(z.device.type, enabled=False):
            vectors = z.detach().to(self.codebook.dtype).permute(0, 2, 3, 1)
            if self.training:
                self._learn(vectors.flatten(0, 2))
            return straight_through(self.codebook[self._nearest(vectors)].permute(0, 3, 1, 2), z)

    def _nearest(self, vectors: Tensor) -> Tensor:
        return (self.codebook.square().sum(1) - 2 * vectors @ self.codebook.T).argmin(-1)

    def _learn(self, rows: Tensor) -> None:
        entries = len(self.codebook)
        fresh = rows[torch.randint(len(rows), (entries,), device=rows.device)]
        unused = self.usage < 0.01 * (1 - self.decay) / entries
        self.codebook.copy_(torch.where(unused[:, None], fresh, self.codebook))
        chosen = self._nearest(rows) == torch.arange(entries, device=rows.device)[:, None]
        shares = chosen.float() / len(rows)  # (entries, rows)
        total = (self.codebook * self.usage[:, None]).lerp(shares @ rows, 1 - self.decay)
        self.usage.lerp_(shares.sum(1), 1 - self.decay)
        self.codebook.copy_(total / self.usage[:, None].clamp(min=1e-12))
