"""Each detector and defence has the part that defines it."""

import pytest
import torch
import torch.nn.functional as F
from made_up import autoencoding, floats, rings

from principals.attacks.objectives import distance
from principals.bench import Scope
from principals.methods import TrainingData
from principals.methods.autoencoder import DEFENCES, PRESETS
from principals.methods.autoencoder.defences.rotation import quarter_turns
from principals.methods.autoencoder.objectives import OBJECTIVES, puzzle
from principals.methods.autoencoder.objectives.critics import Critic, latent_critic
from principals.methods.autoencoder.pieces import mse
from principals.nn import NonLocalMeans

X = floats(rings(32)).cpu()
EPS = 0.1


def spec(method="ae", defence="none", **settings):
    return autoencoding(method, defence, k_s=2, **settings)


def pieces(method):
    torch.manual_seed(0)
    return spec(method).build().net, OBJECTIVES[method](spec(method), EPS)


def trained(defence, steps=30):
    return spec("ae", defence, steps=steps).fit(TrainingData(X, EPS))


def training_inputs(layer):
    seen = []
    layer.register_forward_pre_hook(
        lambda module, args: (module.training and seen.append(args[0])) or None
    )
    return seen


def test_vae_samples_and_pays_for_its_distance_from_the_prior():
    net, vae = pieces("vae")
    assert vae.loss(net, X) != vae.loss(net, X)
    with torch.no_grad():
        before = vae.loss(net, X)
        net.down[3].norm.bias += 10  # the KL gains 50 for each of 128 codes, over 256 pixels
        assert vae.loss(net, X) - before == pytest.approx(25, abs=1)


@pytest.mark.parametrize(
    ("method", "name"),
    [
        ("aae", "latent_critic"),
        ("gpnd", "latent_critic"),
        ("gpnd", "image_critic"),
        ("alocc", "critic"),
        ("puzzle-ae", "critic"),
    ],
)
def test_a_critic_learns_and_steers_the_autoencoder(method, name):
    def gradients(scale):
        net, detector = pieces(method)
        critic = getattr(detector, name)
        with torch.no_grad():
            next(critic.parameters()).mul_(scale)
        detector.loss(net, X).backward()
        return torch.cat([p.grad.flatten() for p in net.parameters()]), critic[-1].weight.grad

    steered, learned = gradients(1)
    assert learned.any()
    assert not torch.equal(steered, gradients(0)[0])


def test_each_player_sees_the_other_as_a_constant():
    critic: Critic = latent_critic(spec())
    fake = torch.randn(4, 32, 2, 2, requires_grad=True)
    critic.learn(torch.randn_like(fake), fake).backward()
    assert fake.grad is None
    critic.zero_grad()
    critic.fool(fake).backward()
    assert fake.grad.any()
    assert all(weight.grad is None for weight in critic.parameters())


def test_alocc_denoises():
    net, alocc = pieces("alocc")
    seen = training_inputs(net.down[0])
    alocc.loss(net, X)
    assert (seen[0] - X).std() == pytest.approx(0.155, rel=0.05)


def test_arae_trains_on_the_change_that_moves_the_latent_most():
    net, arae = pieces("arae")
    seen = training_inputs(net.down[0])
    arae.loss(net, X)
    noisy, encode = (X + EPS * torch.randn_like(X).sign()).clamp(0, 1), net.eval().encode
    assert (seen[0] - X).abs().max() <= EPS + 1e-6
    moved, by_chance = (distance(encode(x), encode(X)).mean() for x in (seen[0], noisy))
    assert moved > 1.5 * by_chance


def test_puzzle_ae_sees_shuffled_tiles_with_one_blank():
    tiles = torch.tensor([[0.2, 0.4], [0.6, 0.8]]).kron(torch.ones(8, 8)).expand(400, 1, 16, 16)
    layouts = puzzle.puzzle(tiles)[100:, 0, ::8, ::8].flatten(1)
    assert ((layouts == 0).sum(1) == 1).all()
    assert len(layouts.unique(dim=0)) > 80
    net, detector = pieces("puzzle-ae")
    seen = training_inputs(net.down[0])
    detector.loss(net, X)
    assert (seen[0] - X)[8:].abs().amax((1, 2, 3)).min() > 2 * EPS


def test_vq_vae_uses_only_codebook_entries_and_passes_gradients_through():
    net, detector = pieces("vq-vae")
    loss = detector.loss(net, X)
    z = net.encode(X).detach().requires_grad_()
    net.eval()
    quantised = net.latent(z)
    assert 1 < len(quantised.permute(0, 2, 3, 1).flatten(0, 2).unique(dim=0)) <= 8
    assert (torch.autograd.grad(quantised.sum(), z)[0] == 1).all()
    assert loss > mse(net.train()(X), X) + 0.01  # the commitment term


def test_pgd_at_trains_on_attacked_images_unless_told_not_to():
    for adversarial, reach in ((True, EPS), (False, 0)):
        method = spec("ae", "pgd-at", steps=1, adversarial=adversarial)
        scorer = method.build()
        seen = training_inputs(scorer.net.down[0])
        list(method.training_steps(scorer, TrainingData(X[:1], EPS)))
        assert (seen[-1] - X[:1]).abs().max() == pytest.approx(reach, abs=1e-6)


def test_fd_and_sat_change_the_network():
    blocks = [m for m in trained("fd", 3).modules() if isinstance(m, NonLocalMeans)]
    assert len(blocks) == 4
    assert all(block.norm.weight.any() for block in blocks)
    assert trained("sat", 1).net.encode(X).min() < 0
    assert isinstance(trained("vector-pca-fd", 1).net.latent.between, NonLocalMeans)


def test_rotnet_sends_its_rotation_loss_into_the_encoder():
    scorer, defence = trained("rotnet-at", 1).requires_grad_(), DEFENCES["rotnet-at"](spec(), EPS)
    defence.loss(scorer, X, 1).backward()
    assert scorer.net.down[0].conv.weight.grad.any()
    assert scorer.net.first_up.conv.weight.grad is None


def test_soap_makes_rotations_easier_to_tell_before_it_scores(monkeypatch):
    scorer, seen = trained("soap"), []
    monkeypatch.setattr(scorer, "plain_errors", lambda x: seen.append(x) or x)
    with torch.no_grad():
        scorer(X)

    def confusion(x):
        logits, truth = scorer.head.guess(scorer.net, quarter_turns(x))
        return F.mse_loss(logits.softmax(1), truth)

    assert 0 < (seen[0] - X).abs().max() <= EPS + 1e-6
    assert confusion(seen[0]) < confusion(X)


def test_apae_lowers_the_error_and_then_weights_it():
    scorer = trained("apae")
    projected = scorer.projected_errors(X)
    assert (projected.mean((1, 2, 3)) < scorer.plain_errors(X).mean((1, 2, 3))).all()
    torch.testing.assert_close(scorer.errors(X), projected / (1e-3 + projected.median(0).values))


def test_the_paper_preset_runs_fifty_epochs_with_two_drops():
    rates = spec(preset="paper").schedule(images=256)
    assert rates.tolist() == pytest.approx([1] * 40 + [0.1] * 40 + [0.01] * 20)


def test_gpnd_cannot_fool_its_critic_by_moving_what_batch_norm_hides():
    net, gpnd = pieces("gpnd")
    gpnd.loss(net.train(), X).backward()
    weight = net.first_up.conv.weight  # batch norm hides each filter's scale, as it does its mean
    along = F.cosine_similarity(weight.flatten(1), weight.grad.flatten(1))
    assert along.abs().max() < 1e-3
    assert net.first_up.norm.num_batches_tracked == 1


def test_the_fair_preset_is_the_quick_one_without_noise_that_only_principals_gets():
    def weights(defence, preset):
        return (
            spec("ae", defence, steps=3, preset=preset).fit(TrainingData(X, EPS)).net.state_dict()
        )

    for defence, same in (("pgd-at", True), ("principals", False)):
        quick, fair = weights(defence, "quick"), weights(defence, "fair")
        assert all(torch.equal(quick[name], fair[name]) for name in quick) == same
    assert PRESETS[Scope().preset].code_noise == 0
