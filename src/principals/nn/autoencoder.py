"""The paper's unified auto-encoder (section 5.1), arranged to do less arithmetic.

In evaluation mode batch norm is folded into the convolutions, and a principal latent space into
the first decoder layer. In either mode the decoder mixes channels before it upsamples.
"""

from collections.abc import Callable

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from principals.nn import fourier
from principals.nn.denoise import NonLocalMeans
from principals.nn.latent import PrincipaLS


def fold(weight: Tensor, norm: nn.BatchNorm2d) -> tuple[Tensor, Tensor]:
    """The weight and bias of a convolution followed by `norm` in evaluation mode."""
    assert norm.running_mean is not None
    assert norm.running_var is not None
    gain = norm.weight * (norm.running_var + norm.eps).rsqrt()
    # The clone lets the statistics move on while a backward pass is pending.
    return weight * gain[:, None, None, None], norm.bias - gain * norm.running_mean.clone()


def _tap_matrix(n: int) -> Tensor:
    """(2n, 3n): bilinear doubling, then the zero-padded shift of each of a kernel's three taps."""
    doubling = F.interpolate(torch.eye(n)[None], scale_factor=2, mode="linear")[0].T
    padded = F.pad(doubling, (0, 0, 1, 1))
    return torch.stack([padded[tap : tap + 2 * n] for tap in range(3)], 2).flatten(1)


class Layer(nn.Module):
    """A 3x3 convolution with batch norm, optionally after doubling an input of size `doubles`."""

    rows: Tensor | None
    columns: Tensor | None

    def __init__(
        self, inputs: int, outputs: int, norm: bool = True, doubles: tuple[int, int] | None = None
    ) -> None:
        super().__init__()
        self.conv = nn.Conv2d(inputs, outputs, 3, padding=1, bias=not norm)
        self.norm = nn.BatchNorm2d(outputs) if norm else None
        for name, side in zip(("rows", "columns"), doubles or (0, 0), strict=True):
            self.register_buffer(name, _tap_matrix(side) if side else None, persistent=False)

    def forward(self, x: Tensor, span: Tensor | None = None) -> Tensor:
        """With `span`, the channels of `x` are coefficients of its columns."""
        weight: Tensor = self.conv.weight
        if span is not None:
            weight = (weight.permute(0, 2, 3, 1) @ span).permute(0, 3, 1, 2)
        if self.norm is None:
            return self._convolve(x, weight, self.conv.bias)
        if not self.training:
            return self._convolve(x, *fold(weight, self.norm))
        return self.norm(self._convolve(x, weight, None))

    def _convolve(self, x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
        if self.rows is None or self.columns is None:
            if _spectra_pay(x, weight):
                return fourier.convolve(x.bfloat16(), weight, bias)
            return F.conv2d(x, weight, bias, padding=1)
        # Mixing channels commutes with upsampling and shifting, and at half size costs a quarter.
        height, width, channels = x.shape[2], x.shape[3], len(weight)
        mixing = weight.permute(2, 3, 0, 1).flatten(0, 2)[:, :, None, None]
        taps = F.conv2d(x, mixing).permute(0, 2, 3, 1)  # on processors, faster than F.linear
        taps = taps.unflatten(3, (3, 3 * channels)).transpose(2, 3)  # (B, H, 3, W, 3 * C)
        wide = _left_multiply(self.columns, taps.reshape(-1, 3 * width, channels))
        y = _left_multiply(self.rows, wide.reshape(-1, 3 * height, 2 * width * channels))
        y = y.reshape(-1, 2 * height, 2 * width, channels)
        return (y if bias is None else y + bias.to(y.dtype)).permute(0, 3, 1, 2)


def _spectra_pay(x: Tensor, weight: Tensor) -> bool:
    """They do for wide layers on small maps and large batches, in a processor's bfloat16."""
    hurried = x.device.type == "cpu" and torch.is_autocast_enabled("cpu")
    return hurried and len(x) >= 64 and x[0, 0].numel() <= 64 and min(weight.shape[:2]) >= 128


def _left_multiply(matrix: Tensor, stack: Tensor) -> Tensor:
    if stack.shape[2] < 8:  # many thin products are slower than one product and a transpose
        product = F.linear(stack.transpose(1, 2).flatten(0, 1), matrix)
        return product.unflatten(0, (-1, stack.shape[2])).transpose(1, 2)
    return torch.bmm(matrix.to(stack.dtype).expand(stack.shape[0], -1, -1), stack)


class AutoEncoder(nn.Module):
    """Four convolutions down and four up. `latent` acts between them, on `latent_shape`.

    A `bounded` encoder ends on a sigmoid. A `variational` one has a second head for log-variance.
    The output is a sigmoid, or with `literal_output` batch norm and ReLU as the paper's text says.
    """

    def __init__(
        self,
        channels: int,
        size: tuple[int, int] = (32, 32),
        width: int = 64,
        smooth: bool = False,
        denoise: bool = False,
        bounded: bool = False,
        variational: bool = False,
        literal_output: bool = False,
    ) -> None:
        super().__init__()
        widths = [channels, width, 2 * width, 4 * width, 8 * width]
        sizes = [(size[0] >> level, size[1] >> level) for level in range(4)]
        self.latent_shape = (widths[4], *sizes[3])
        self.activation: Callable[[Tensor], Tensor] = F.silu if smooth else F.relu
        self.last_activation = torch.sigmoid if bounded else self.activation
        self.output = self.activation if literal_output else torch.sigmoid
        self.down = nn.ModuleList(Layer(widths[i], widths[i + 1]) for i in range(4))
        self.log_variance = Layer(widths[3], widths[4]) if variational else None
        self.denoise = nn.ModuleList(
            NonLocalMeans(wide) if denoise else nn.Identity() for wide in widths[1:]
        )
        self.latent: nn.Module = nn.Identity()
        self.first_up = Layer(widths[4], widths[3])
        self.up = nn.ModuleList(
            Layer(widths[i], widths[i - 1], i > 1 or literal_output, sizes[i]) for i in (3, 2, 1)
        )

    def forward(self, x: Tensor) -> Tensor:
        return self.reconstruct(self.encode(x))

    def trunk(self, x: Tensor) -> Tensor:
        """The first three encoder stages."""
        x = x.to(memory_format=torch.channels_last)  # `contiguous` would pass over grey pictures
        for layer, denoise in zip(self.down[:3], self.denoise, strict=False):
            if self.activation is F.relu:  # increasing, so it can act on a quarter of the values
                x = denoise(F.max_pool2d(layer(x), 2).relu())
            else:
                x = denoise(F.max_pool2d(self.activation(layer(x)), 2))
        return x

    def code(self, x: Tensor) -> Tensor:
        """The encoder's output before its last activation."""
        return self.down[3](self.trunk(x))

    def activate(self, code: Tensor) -> Tensor:
        """From a code to the latent Z."""
        return self.denoise[3](self.last_activation(code))

    def encode(self, x: Tensor) -> Tensor:
        """The latent Z, before `latent` acts on it."""
        return self.activate(self.code(x))

    def decode(self, z: Tensor) -> Tensor:
        """An image from a latent that `latent` has already acted on."""
        return self._upsample(self.first_up(z))

    def reconstruct(self, z: Tensor) -> Tensor:
        """`decode(latent(z))`."""
        latent = self.latent
        if self.training or not isinstance(latent, PrincipaLS):
            return self.decode(latent(z))
        # Each position is the mean plus a few basis vectors, so convolve their coefficients.
        with torch.autocast(z.device.type, enabled=False):
            maps = latent.maps(latent.encode(z), z.shape[2], z.shape[3])
            span = torch.cat([latent.vector.basis, latent.vector.mean[:, None]], 1)
            x = self.first_up(torch.cat([maps, torch.ones_like(maps[:, :1])], 1), span)
        return self._upsample(x.contiguous(memory_format=torch.channels_last))

    def _upsample(self, x: Tensor) -> Tensor:
        for layer in self.up:
            x = layer(self.activation(x))
        return self.output(x.to(self.first_up.conv.weight.dtype))
