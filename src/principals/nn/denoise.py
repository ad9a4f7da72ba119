"""Feature denoising (Xie et al., CVPR 2019)."""

from torch import Tensor, nn


class NonLocalMeans(nn.Module):
    """Adds to each position a Gaussian-weighted mean of all positions. Starts as the identity."""

    def __init__(self, channels: int) -> None:
        super().__init__()
        self.query, self.key = _embedding(channels), _embedding(channels)
        self.mix = nn.Conv2d(channels, channels, 1, bias=False)
        self.norm = nn.BatchNorm2d(channels)
        nn.init.zeros_(self.norm.weight)

    def forward(self, u: Tensor) -> Tensor:
        rows = u.flatten(2).transpose(1, 2)  # (B, H * W, C)
        query, key = self.query(rows), self.key(rows)
        weights = (query * query.shape[2] ** -0.5 @ key.transpose(1, 2)).softmax(2)
        means = (weights @ rows).transpose(1, 2).reshape(u.shape)
        return u + self.norm(self.mix(means))


def _embedding(channels: int) -> nn.Module:
    if channels == 1:  # one channel cannot be halved
        return nn.Identity()
    linear = nn.Linear(channels, channels // 2, bias=False)
    nn.init.normal_(linear.weight, std=0.01)
    return linear
