import json

import numpy as np
import pytest
import torch
from made_up import DEVICE, bars, rings, write_images
from PIL import Image
from sklearn.decomposition import PCA
from torch.testing import assert_close

from principals import PrincipalsError, leaking
from principals.leaking import Basis, Classifier, Course, evaluation, subspace
from principals.leaking.classifier import Design, simplex
from principals.leaking.labelled import class_sources
from principals.leaking.networks import NETWORKS
from principals.leaking.pretrained import HubClassifier


def images(count, side):
    generator = torch.Generator().manual_seed(0)
    directions = torch.linalg.qr(torch.randn(side * side, 40, generator=generator)).Q.T
    codes = torch.randn(count, 40, generator=generator) * 0.85 ** torch.arange(40)
    return (0.5 + 0.3 * codes @ directions).view(count, 1, side, side)


@pytest.fixture(scope="module")
def basis():
    return leaking.fit_basis(images(500, 12), 30)


@pytest.mark.parametrize(("count", "side"), [(500, 24), (900, 25), (50, 70), (300, 70)], ids=str)
def test_each_route_agrees_with_scikit_learn(count, side, monkeypatch):
    monkeypatch.setattr("principals.leaking.basis._CHUNK_VALUES", 1 << 18)
    x = images(count, side)
    ours, theirs = leaking.fit_basis(x, 10), PCA(10, svd_solver="full").fit(x.flatten(1).double())
    np.testing.assert_allclose(ours.variances, theirs.explained_variance_, rtol=1e-3)
    np.testing.assert_allclose(
        np.abs((ours.vectors.numpy() * theirs.components_).sum(1)), 1, atol=1e-3
    )
    np.testing.assert_allclose(ours.mean.flatten(), theirs.mean_, atol=1e-5)
    assert ours.captured == pytest.approx(theirs.explained_variance_ratio_.sum(), rel=1e-4)


def test_alpha_of_a_known_gradient_and_of_a_random_one(basis):
    off = torch.randn(144)
    off -= basis.vectors.T @ (basis.vectors @ off)
    direction = 1e-25 * (0.6 * basis.vectors[4] + 0.8 * off / off.norm())
    leak = leaking.measure(lambda x: x.flatten(1) @ direction, images(20, 12), basis)
    for of in ("gradients", "perturbations"):
        assert (leak.alpha(of, 4), leak.alpha(of, 5)) == pytest.approx((0, 0.36), abs=0.01)
    assert leak.alpha("images", 30) > 0.99
    assert basis.beta(torch.randn(4000, 144)).sum(1).mean() == pytest.approx(30 / 144, abs=0.005)
    with pytest.raises(PrincipalsError, match="no gradient"):
        leaking.measure(lambda x: x.detach().sum((1, 2, 3)), images(4, 12), basis)


@pytest.mark.parametrize("add", [subspace.noise, subspace.spread_noise])
def test_noise_keeps_the_subspace_and_restores_the_lost_energy(add, basis):
    torch.manual_seed(0)
    x = images(500, 12)
    noisy = add(x, basis, 5)
    assert_close(basis.project(noisy, 5), basis.project(x, 5), atol=1e-5, rtol=0)
    assert noisy.var(0).sum() == pytest.approx(basis.total_variance, rel=0.03)


def test_poison_hides_the_label_in_one_weak_component(basis):
    labels = torch.arange(500) % 4
    poisoned = subspace.poison(images(500, 12), labels, 4, basis, 10)
    codes = (poisoned - basis.mean).flatten(1) @ basis.vectors[10:].T
    assert torch.equal(codes.argmax(1), labels)
    assert_close(codes.var(0)[:4], basis.variances[10:14], rtol=0.01, atol=0)
    assert codes[:, 4:].abs().max() < 1e-5


def test_mmc_centres_form_a_regular_simplex():
    centres = simplex(10, 256)
    assert_close(centres @ centres.T, (torch.eye(10) * 10 - 1) * 100 / 9, atol=1e-3, rtol=0)


@pytest.mark.parametrize("network", NETWORKS)
def test_every_network_classifies(network):
    assert Classifier(Design(network, "mmc", 7, 3, 32, 24))(torch.rand(2, 3, 40, 40)).shape == (
        2,
        7,
    )


def test_resnets_have_their_published_size():
    for network, millions in (("resnet18", 11.17), ("resnet50", 23.52)):
        weights = Classifier(Design(network, "sce", 10, 3, 32, 32)).parameters()
        assert sum(w.numel() for w in weights) / 1e6 == pytest.approx(millions, abs=0.01)


def test_attacks_find_a_linear_classifiers_margin():
    net = Classifier(Design("small", "sce", 2, 1, 8, 8)).eval()
    net.forward = lambda x: torch.stack([0 * x.mean((1, 2, 3)), x.mean((1, 2, 3)) - 0.5], 1)
    x, labels = (
        torch.tensor([0.45, 0.3, 0.8]).view(3, 1, 1, 1).expand(3, 1, 8, 8),
        torch.tensor([0, 0, 1]),
    )
    assert evaluation.smallest_attack(net, x, labels).tolist() == pytest.approx(
        [0.4, 1.6, 2.4], abs=0.02
    )
    pairs = [(x, labels)]
    assert evaluation.bim(net, pairs, 1, 10, targeted=True) == pytest.approx(200 / 3)
    assert evaluation.adaptive(net, pairs, 2) == pytest.approx(100 / 3)


@pytest.fixture(scope="module")
def tree(tmp_path_factory):
    root = tmp_path_factory.mktemp("classes")
    write_images(root / "ring", rings(40))
    return write_images(root / "bar", bars(40)).parent


def test_both_tree_layouts(tree, tmp_path):
    assert [own[0].only for own in class_sources(tree, "test")] == [[*range(4, 40, 5)]] * 2
    for part in ("train", "val"):
        (tmp_path / part).symlink_to(tree)
    assert [own[0].total() for own in class_sources(tmp_path, "test")] == [40, 40]


@pytest.mark.parametrize(
    "settings",
    [
        {"loss": "mmc", "training": "pca"},
        {"training": "noise", "eps": 0.02, "attack_steps": 1},
        {"layer": "principals", "k_v": 2},
    ],
    ids=str,
)
def test_a_classifier_learns_and_reloads(settings, tree, tmp_path):
    net = leaking.train(tree, None, Course(dim=8, epochs=60, **settings))
    net.save(tmp_path / "net")
    loaded = Classifier.load(tmp_path / "net")
    x = torch.tensor(np.concatenate([bars(4, 9), rings(4, 9)])).permute(0, 3, 1, 2).to(DEVICE) / 255
    assert loaded(x).argmax(1).tolist() == [0] * 4 + [1] * 4
    assert loaded.history == net.history
    assert len(net.history["alpha"]) == 60


def test_the_commands(cli, tree, whole_model, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(evaluation, "RADII", (1,))
    pictures = ("--eigenvectors", "e.png", "--reconstructions", "r.png")
    assert cli("leak", "basis", tree, "-o", "basis", "--dim", 20, *pictures).status == 0
    assert len(Basis.load("basis").vectors) == 20
    assert (
        cli(
            "leak", "train", tree, "-o", "net", "--basis", "basis", "--dim", 8, "--epochs", 2
        ).status
        == 0
    )
    assert (
        "adaptive 1" in cli("leak", "evaluate", "net", tree, "--basis", "basis", "--limit", 4).out
    )
    whole_model.save("detector")
    for model in ("net", "detector"):
        run = cli(
            "leak",
            "measure",
            model,
            tree,
            "--basis",
            "basis",
            "--json",
            "a.json",
            "--plot",
            "a.png",
        )
        assert "random direction" in run.out
        alpha = json.loads((tmp_path / "a.json").read_text())["alpha"]
        assert 0 < alpha["gradients"][-1] < alpha["images"][-1] <= 1


@pytest.mark.parametrize("architecture", ["resnet", "vit"])
def test_a_hugging_face_classifier_from_a_folder(architecture, basis, tmp_path):
    hub = pytest.importorskip("transformers")
    sizes = {"hidden_sizes": [8], "depths": [1], "embedding_size": 8, "image_size": 32}
    sizes |= {"hidden_size": 12, "num_hidden_layers": 1, "intermediate_size": 8}
    config = hub.AutoConfig.for_model(architecture, **sizes)
    hub.AutoModelForImageClassification.from_config(config).save_pretrained(tmp_path)
    (tmp_path / "preprocessor_config.json").write_text('{"image_mean": [0.4, 0.4, 0.4]}')
    leak = leaking.measure(tmp_path, images(3, 12), basis, perturbations=False)
    assert (leak.images, leak.dropped) == (3, 0)
    assert 0 < leak.alpha("gradients", 30) < 1


@pytest.mark.parametrize(
    ("family", "settings"),
    [
        ("ConvNext", {"size": 32, "crop_pct": 0.875, "image_mean": [0.2, 0.4, 0.6]}),
        ("ConvNext", {"size": 384}),
        ("ViT", {"size": {"height": 32, "width": 40}, "do_normalize": False}),
        ("DeiT", {"size": 40, "crop_size": 32}),
        ("Bit", {"size": {"shortest_edge": 40}, "crop_size": 32}),
        ("MobileViT", {"size": {"shortest_edge": 40}, "crop_size": 32}),
        ("EfficientNet", {"size": 32, "include_top": True, "resample": 3}),
        ("PoolFormer", {"size": {"shortest_edge": 32}, "crop_size": 32}),
        ("Levit", {"size": {"shortest_edge": 32}, "crop_size": 32}),
    ],
)
def test_hub_preprocessing_is_the_models_own(family, settings, tmp_path):
    hub = pytest.importorskip("transformers")
    config = hub.ResNetConfig(embedding_size=8, hidden_sizes=[8], depths=[1])
    hub.ResNetForImageClassification(config).save_pretrained(tmp_path)
    settings = {"image_processor_type": f"{family}ImageProcessor", **settings}
    (tmp_path / "preprocessor_config.json").write_text(json.dumps(settings))
    picture = np.random.default_rng(0).integers(60, 200, (50, 71, 3), np.uint8)
    processor = hub.AutoImageProcessor.from_pretrained(tmp_path)
    theirs = processor(Image.fromarray(picture), return_tensors="pt")["pixel_values"]
    x = torch.tensor(picture).permute(2, 0, 1)[None] / 255
    ours = HubClassifier(str(tmp_path), "cpu").preprocessing(x)
    assert (ours - theirs).abs().max() < 0.02 * (theirs.max() - theirs.min())
