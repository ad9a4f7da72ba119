import copy

import pytest
import torch
import torch.nn.functional as F
from literal import Literal
from made_up import DEVICE, autoencoding
from torch.testing import assert_close

from principals import PrincipalsError
from principals.methods import TrainingData
from principals.nn import Frontend, NonLocalMeans, PrincipaLS, fourier
from principals.nn.autoencoder import Layer
from principals.nn.latent import RunningPCA
from principals.support.runtime import mixed_precision


def latents(count=64, seed=0):
    generator = torch.Generator().manual_seed(seed)
    scales = torch.linspace(2, 0.2, 12)[:, None, None] * torch.linspace(1.5, 0.3, 16).view(4, 4)
    return (torch.randn(count, 12, 4, 4, generator=generator) * scales).to(DEVICE)


@pytest.fixture(params=[(1, 8), (3, 5), (2, None), (12, 16)], ids=str)
def layer(request):
    trained = PrincipaLS(12, 16, *request.param).to(DEVICE)
    for seed in range(20):
        trained(latents(seed=seed))
    return trained.eval()


def test_bases_stay_orthonormal(layer):
    for pca in filter(None, (layer.vector, layer.spatial)):
        gram = pca.basis.T @ pca.basis
        assert_close(gram, torch.eye(len(gram), device=DEVICE), atol=1e-5, rtol=0)


def test_it_is_a_projection_of_the_stated_rank(layer):
    once = layer(latents(300, 99))
    assert_close(layer(once), once, atol=1e-4, rtol=0)
    rank = layer.vector.basis.shape[1] * (layer.spatial.basis.shape[1] if layer.spatial else 16)
    assert torch.linalg.matrix_rank((once - once.mean(0)).flatten(1), rtol=1e-4) == rank


def test_evaluation_is_per_image_stateless_and_reloads(layer):
    before, z = copy.deepcopy(layer.state_dict()), latents(8, 99)
    assert_close(layer(z[3:4]), layer(z)[3:4], atol=1e-5, rtol=0)
    assert_close(layer.state_dict(), before, atol=0, rtol=0)
    fresh = PrincipaLS(12, 16, layer.vector.basis.shape[1], None).to(DEVICE)
    fresh.spatial = copy.deepcopy(layer.spatial)
    fresh.load_state_dict(before)
    assert torch.equal(fresh.eval()(z), layer(z))


def test_it_refuses_to_score_before_it_has_components():
    with pytest.raises(PrincipalsError, match="no components"):
        PrincipaLS(12, 16).eval()(latents().cpu())


def test_the_signs_of_eigenvectors_do_not_matter(monkeypatch):
    def trained():
        layer = PrincipaLS(12, 16, 1, 4).to(DEVICE)
        return [layer(latents(seed=seed)) for seed in range(5)][-1]

    usual, eigh = trained(), torch.linalg.eigh

    def flipped(matrix):
        values, vectors = eigh(matrix)
        signs = (-1) ** torch.arange(len(values))
        return torch.return_types.linalg_eigh((values, vectors * signs))

    monkeypatch.setattr(torch.linalg, "eigh", flipped)
    assert_close(trained(), usual, atol=1e-4, rtol=0)


def test_the_running_basis_finds_the_principal_subspace_from_a_wrong_start():
    torch.manual_seed(0)
    pca, deviations = RunningPCA(16, 4), 0.7 ** torch.arange(16.0)
    pca.start(torch.randn(128, 16))
    for _ in range(300):
        pca.update(torch.randn(128, 16) * deviations + 3, torch.tensor(0.05))
    assert pca.basis[:4].square().sum() > 3.98
    assert_close(pca.mean, torch.full((16,), 3.0), atol=0.1, rtol=0)


def test_a_batch_too_small_to_span_the_maps_leaves_them_alone():
    layer = PrincipaLS(12, 16).to(DEVICE)
    layer(latents())
    before = layer.spatial.basis.clone()
    layer(latents(8, 1))
    assert torch.equal(layer.spatial.basis, before)


@pytest.mark.parametrize("channels", [1, 3])
def test_the_fast_autoencoder_is_the_literal_one(channels, monkeypatch):
    monkeypatch.setattr(torch.backends.cudnn, "allow_tf32", False)
    x = torch.rand(40, channels, 32, 32, generator=torch.Generator().manual_seed(0)).to(DEVICE)
    spec = autoencoding("ae", "principals", channels, 32, 16, steps=5)
    fast = spec.fit(TrainingData(x, 0.05))
    x.requires_grad_()
    ours, theirs = fast(x), Literal.like(fast)(x)
    assert_close(ours, theirs, atol=1e-6, rtol=1e-5)
    gradients = (torch.autograd.grad(scores.sum(), x)[0] for scores in (ours, theirs))
    assert_close(*gradients, atol=1e-6, rtol=1e-3)


@pytest.mark.parametrize("size", [(4, 6), (20, 16)])
def test_a_doubling_layer_is_the_same_in_mixed_precision(size):
    torch.manual_seed(0)
    layer, x = Layer(16, 8, False, size).to(DEVICE), torch.randn(3, 16, *size, device=DEVICE)
    with mixed_precision(x.device):
        ours = layer(x)
    plain = layer.conv(F.interpolate(x, scale_factor=2, mode="bilinear"))
    assert_close(ours.float(), plain, atol=0.03, rtol=0)


def test_a_new_denoising_block_is_the_identity():
    z = latents().cpu()
    assert torch.equal(NonLocalMeans(12)(z), z)


@pytest.mark.parametrize("stored", [(5, 7), (16, 16), (33, 90), (400, 12), (2, 1200)])
def test_preprocessing_weights_are_positive_and_sum_to_one(stored):
    frontend = Frontend(1, (16, 12))
    weights = torch.autograd.functional.jacobian(frontend, torch.rand(1, 3, *stored))
    assert weights.min() >= 0
    assert (weights.double().sum((4, 5, 6, 7)) - 1).abs().max() < frontend.rounding(*stored) / 4


@pytest.mark.parametrize("size", [(4, 4), (8, 8), (3, 5), (1, 2)])
def test_products_of_spectra_are_a_convolution(size):
    torch.manual_seed(0)
    given = [
        torch.randn(shape, requires_grad=True) for shape in ((3, 6, *size), (5, 6, 3, 3), (5,))
    ]
    ours, usual = fourier.convolve(*given), F.conv2d(*given, padding=1)
    assert_close(ours, usual, atol=1e-4, rtol=0)
    slopes = (torch.autograd.grad(y.square().mean(), given) for y in (ours, usual))
    assert_close(*slopes, atol=1e-4, rtol=1e-4)
    hurried = fourier.convolve(given[0].bfloat16(), *given[1:])
    assert (hurried - usual).norm() < 0.015 * usual.norm()
