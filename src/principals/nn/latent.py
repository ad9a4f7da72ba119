"""The principal latent space (Lo, Oza and Patel, TPAMI 2022, section 4)."""

import torch
from torch import Tensor, nn

from principals.errors import PrincipalsError

_SUBSPACE_ITERATIONS = 4


class RunningPCA(nn.Module):
    """A mean and `k` orthonormal components, kept as moving averages over batches.

    The paper averages eigenvectors as they come, but their signs and order are arbitrary, so that
    average cancels itself. Here the batch's principal subspace is found by iterating from the
    current basis, which keeps it aligned with that basis and needs no host synchronisation.
    """

    mean: Tensor
    basis: Tensor

    def __init__(self, features: int, k: int) -> None:
        super().__init__()
        if not 1 <= k <= features:
            raise PrincipalsError(f"cannot keep {k} principal components of {features}")
        self.register_buffer("mean", torch.zeros(features))
        self.register_buffer("basis", torch.eye(features, k))

    @torch.no_grad()
    def start(self, rows: Tensor) -> None:
        """Copy the statistics of one batch."""
        vectors = torch.linalg.eigh(_covariance(rows).cpu()).eigenvectors  # ascending
        self.mean.copy_(rows.mean(0))
        self.basis.copy_(vectors.flip(1)[:, : self.basis.shape[1]])

    @torch.no_grad()
    def update(self, rows: Tensor, rate: Tensor) -> None:
        """Equations 12 and 13."""
        covariance = _covariance(rows)
        covariance = covariance / covariance.trace().clamp(min=1e-30)
        old = batch = self.basis.double()
        for _ in range(_SUBSPACE_ITERATIONS):
            # The shift leaves alone any direction that the batch says nothing about.
            batch = _orthonormal(covariance @ batch + 1e-6 * batch)
        aligned = batch @ (batch.T @ old)  # the old basis, seen from within the batch's subspace
        self.basis.copy_(_orthonormal(old.lerp(aligned, rate.double())))
        self.mean.lerp_(rows.mean(0), rate)

    def encode(self, rows: Tensor) -> Tensor:
        """Equation 4. The clone lets the basis move on while a backward pass is pending."""
        return (rows - self.mean) @ self.basis.clone()

    def decode(self, codes: Tensor) -> Tensor:
        """Equation 5."""
        return codes @ self.basis.clone().T + self.mean


def _covariance(rows: Tensor) -> Tensor:
    centred = rows - rows.mean(0)
    return (centred.T @ centred).double()


def _orthonormal(columns: Tensor) -> Tensor:
    """Gram-Schmidt by Cholesky. Unlike a Householder QR, it never flips a column's sign."""
    if columns.shape[1] == 1:
        return columns / columns.norm()
    factor = torch.linalg.cholesky_ex(columns.T @ columns).L
    return torch.linalg.solve_triangular(factor.T, columns, upper=True, left=False)


class PrincipaLS(nn.Module):
    """Projects a latent of shape (B, channels, H, W) onto its principal latent space.

    Vector-PCA keeps `k_v` directions of the channels; Spatial-PCA keeps `k_s` directions of each
    resulting map, whose H * W is `positions`. Each forward pass in training mode moves the
    components; in evaluation mode the layer is a fixed affine projection. Put a sigmoid before it.

    With `k_s=None` there is no Spatial-PCA, and `between` may act on the maps in its place.
    `warm_up` raises the rates to 1/t at step t, so that a short run forgets its first batch.
    `noise`, as a share of the code's RMS, is added to it in training, so that the decoder learns
    to do without weak components. Neither is in the paper.
    Set `pace` to scale both rates, as the paper does with its learning rate.
    """

    steps: Tensor
    pace: Tensor

    def __init__(
        self,
        channels: int = 512,
        positions: int = 16,
        k_v: int = 1,
        k_s: int | None = 8,
        eta_v: float = 0.1,
        eta_s: float = 0.001,
        warm_up: bool = True,
        noise: float = 0.0,
        between: nn.Module | None = None,
    ) -> None:
        super().__init__()
        self.vector = RunningPCA(channels, k_v)
        self.spatial = None if k_s is None else RunningPCA(positions, k_s)
        self.between = between or nn.Identity()
        self.eta_v, self.eta_s, self.warm_up, self.noise = eta_v, eta_s, warm_up, noise
        self.register_buffer("steps", torch.zeros(()))
        self.register_buffer("pace", torch.ones(()), persistent=False)
        # Mirrors `steps > 0`, so that the forward pass need not wait for the device.
        self._started = False
        self.register_load_state_dict_post_hook(_note_started)

    def forward(self, z: Tensor) -> Tensor:
        with torch.autocast(z.device.type, enabled=False):
            return self.decode(self.encode(z), z.shape[2], z.shape[3])

    def encode(self, z: Tensor) -> Tensor:
        """Equations 6 to 9: the code, of shape (B, k_v, k_s), or (B, k_v, H * W)."""
        if not self._started and not self.training:
            raise PrincipalsError("PrincipaLS has no components yet; run a batch in training mode")
        vectors = z.to(self.steps.dtype).flatten(2).transpose(1, 2)  # (B, H * W, channels)
        self._learn(self.vector, vectors, self.eta_v)
        code = self.vector.encode(vectors).transpose(1, 2)  # one map for each of k_v
        if self.spatial is not None:
            self._learn(self.spatial, code, self.eta_s)
            code = self.spatial.encode(code)
        if self.training:
            self._started = True
            self.steps += 1
            if self.noise:
                code = code + self.noise * (code.square().mean() + 1e-12).sqrt() * torch.randn_like(
                    code
                )
        return code

    def decode(self, code: Tensor, height: int, width: int) -> Tensor:
        """Equation 11, on the result of `maps`."""
        vectors = self.maps(code, height, width).permute(0, 2, 3, 1)
        return self.vector.decode(vectors).permute(0, 3, 1, 2)

    def maps(self, code: Tensor, height: int, width: int) -> Tensor:
        """Equation 10: each position's coefficients of the channels' basis, as (B, k_v, H, W)."""
        maps = code if self.spatial is None else self.spatial.decode(code)
        return self.between(maps.unflatten(2, (height, width)))

    def _learn(self, pca: RunningPCA, samples: Tensor, eta: float) -> None:
        if not self.training:
            return
        rows = samples.detach().flatten(0, 1)
        if rows.shape[1] != len(pca.mean):
            raise PrincipalsError(
                f"PrincipaLS was built for {len(pca.mean)} channels or positions, "
                f"but the latent has {rows.shape[1]}"
            )
        if not self._started:
            pca.start(rows)
        elif len(rows) > pca.basis.shape[1]:  # fewer rows cannot span k directions
            rate = eta * self.pace
            pca.update(rows, rate.maximum(1 / (self.steps + 1)) if self.warm_up else rate)


def _note_started(layer: PrincipaLS, _: object) -> None:
    layer._started = bool(layer.steps > 0)
