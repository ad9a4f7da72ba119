"""The paper, transcribed as plainly as it reads: eager, float32, nothing folded or reordered.

It is the baseline of the speed benchmark, and the reference that the fast path is tested against.
"""

import torch
from torch import nn


def block(inputs, outputs, activation):
    conv = nn.Conv2d(inputs, outputs, 3, padding=1, bias=False)
    return [conv, nn.BatchNorm2d(outputs), activation]


class PCA(nn.Module):
    def __init__(self, features, k, eta):
        super().__init__()
        self.eta = eta
        self.register_buffer("mean", torch.zeros(features))
        self.register_buffer("basis", torch.eye(features, k))

    def forward(self, rows):
        if self.training:
            with torch.no_grad():
                centred = rows - rows.mean(0)
                vectors = torch.linalg.eigh(centred.T @ centred).eigenvectors
                top = vectors.flip(1)[:, : self.basis.shape[1]]
                top = top * (top * self.basis).sum(0).sign()
                self.mean = self.mean.lerp(rows.mean(0), self.eta)
                self.basis = self.basis.lerp(top, self.eta)
        return (rows - self.mean) @ self.basis

    def inverse(self, codes):
        return codes @ self.basis.T + self.mean


class Literal(nn.Module):
    """The auto-encoder with PrincipaLS at 32x32. Its output is the score."""

    def __init__(self, channels, width=64):
        super().__init__()
        w, pool, up = width, nn.MaxPool2d(2), nn.Upsample(scale_factor=2, mode="bilinear")
        self.encoder = nn.Sequential(
            *(*block(channels, w, nn.ReLU()), pool),
            *(*block(w, 2 * w, nn.ReLU()), pool),
            *(*block(2 * w, 4 * w, nn.ReLU()), pool),
            *block(4 * w, 8 * w, nn.Sigmoid()),
        )
        self.vector, self.spatial = PCA(8 * w, 1, 0.1), PCA(16, 8, 0.001)
        self.decoder = nn.Sequential(
            *(*block(8 * w, 4 * w, nn.ReLU()), up),
            *(*block(4 * w, 2 * w, nn.ReLU()), up),
            *(*block(2 * w, w, nn.ReLU()), up),
            *(nn.Conv2d(w, channels, 3, padding=1), nn.Sigmoid()),
        )

    def forward(self, x):
        z = self.encoder(x).permute(0, 2, 3, 1)
        maps = self.vector(z.flatten(0, 2)).view(len(x), 16)
        maps = self.spatial.inverse(self.spatial(maps))
        z = self.vector.inverse(maps.view(-1, 1)).view(z.shape).permute(0, 3, 1, 2).contiguous()
        return (self.decoder(z) - x).square().mean((1, 2, 3))

    @classmethod
    def like(cls, scorer):
        """With the weights of one of the library's PrincipaLS scorers."""
        net = scorer.net
        weight = net.down[0].conv.weight
        twin = cls(weight.shape[1], weight.shape[0]).to(weight.device)
        ours = [net.down, net.latent.vector, net.latent.spatial, net.first_up, net.up]
        tensors = [tensor for part in ours for tensor in part.state_dict().values()]
        twin.load_state_dict(dict(zip(twin.state_dict(), tensors, strict=True)))
        return twin.eval()


def training_step(model, optimiser, x, eps, steps=5):
    """PGD adversarial training."""
    model.eval()
    adversarial = x
    for _ in range(steps):
        adversarial = adversarial.detach().requires_grad_()
        (gradient,) = torch.autograd.grad(model(adversarial).sum(), adversarial)
        adversarial = adversarial + 2.5 * eps / steps * gradient.sign()
        adversarial = adversarial.clamp(x - eps, x + eps).clamp(0, 1)
    model.train()
    optimiser.zero_grad()
    model(adversarial.detach()).mean().backward()
    optimiser.step()
