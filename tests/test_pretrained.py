import socket
import subprocess
import sys

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from made_up import DEVICE, bars, floats, parts, rings, stained, write_dinov2, write_images
from PIL import Image, ImageFilter
from torch.testing import assert_close

import principals
from principals import PrincipalsError
from principals.methods import Request
from principals.methods.pretrained import Pretrained, bank, hub
from principals.support.runtime import only_float32, quick_type, seeded

MEAN, DEVIATION = torch.tensor([[0.485, 0.456, 0.406], [0.229, 0.224, 0.225]]).view(2, 3, 1, 1)


def pretrained(data, **settings):
    return principals.fit(data, **{"method": "pretrained", "size": (84, 126), **settings})


@pytest.fixture(scope="module")
def model():
    return pretrained(parts(30))


def backbone_of(network, folder, size):
    """Our copy of a network of the hub's, whose every weight is first made random."""
    generator = torch.Generator().manual_seed(0)
    for tensor in network.eval().state_dict().values():
        if tensor.is_floating_point():
            tensor += 0.1 * torch.rand(tensor.shape, generator=generator) - 0.05
    network.save_pretrained(folder)
    spec = Pretrained.plan(Request("pretrained", "local", 3, size, size), backbone=folder)
    ours = spec.build().backbone
    ours.adopt(hub.fetch(str(folder)).weights())
    return ours, torch.rand(2, 3, *size, generator=generator)


@pytest.mark.parametrize("registers", [0, 4])
@torch.no_grad()
def test_dinov2_gives_what_the_hubs_own_code_does(registers, tmp_path):
    library = pytest.importorskip("transformers")
    shape = {"hidden_size": 32, "num_hidden_layers": 12, "num_attention_heads": 2, "image_size": 70}
    network = (
        library.Dinov2WithRegistersModel(library.Dinov2WithRegistersConfig(patch_size=14, **shape))
        if registers
        else library.Dinov2Model(library.Dinov2Config(**shape))
    )
    ours, x = backbone_of(network, tmp_path, (140, 168))
    states = network((x - MEAN) / DEVIATION, output_hidden_states=True).hidden_states[4:9]
    wanted = F.normalize(sum(F.layer_norm(s, (32,)) for s in states)[:, 1 + registers :], dim=2)
    with only_float32():
        assert_close(ours(x).patches, wanted, atol=1e-4, rtol=0)
    assert_close(ours(x).patches, wanted, atol=0.02, rtol=0)


@pytest.mark.parametrize("layer", ["basic", "bottleneck"])
@torch.no_grad()
def test_resnet_gives_what_the_hubs_own_code_does(layer, tmp_path):
    library = pytest.importorskip("transformers")
    shape = {"embedding_size": 8, "hidden_sizes": [8, 16, 32, 32], "depths": [2, 1, 2, 1]}
    network = library.ResNetForImageClassification(library.ResNetConfig(layer_type=layer, **shape))
    ours, x = backbone_of(network, tmp_path, (64, 96))
    third = network((x - MEAN) / DEVIATION, output_hidden_states=True).hidden_states[3]
    with only_float32():
        assert_close(ours(x).picture, F.normalize(third.mean((2, 3))), atol=1e-5, rtol=0)
    found, new = pretrained(parts(8), backbone=tmp_path, size=64), parts(2, seed=1)
    assert (found.score(stained(new)) > found.score(new)).all()


def test_defects_are_flagged_and_good_parts_pass(model):
    assert model.predict(stained(parts(10, seed=1))).all()
    assert model.predict(parts(40, seed=2)).mean() <= 0.1
    assert model.calibration.images >= 29  # all of them train, and calibrate too
    assert model.origin.images == 30


def test_bad_light_and_focus_are_flagged_without_the_certified_part(model):
    good = parts(1, seed=1)[0]
    half_lit = np.concatenate([good[:, :48] // 3, good[:, 48:]], 1)
    blurred = Image.fromarray(good).filter(ImageFilter.GaussianBlur(10))
    assert model.predict([0 * good, good // 3, 255 - good, half_lit, blurred]).all()


def test_five_pictures_are_enough():
    model = pretrained(parts(5))
    assert model.score(stained(parts(5, seed=1))).min() > model.score(parts(5, seed=2)).max()


def test_several_variants_can_share_a_folder():
    def mixed(count, seed):
        return np.concatenate([parts(count, seed), bars(count // 4, seed, (64, 96), 3)])

    model, new = pretrained(mixed(32, 0)), mixed(16, 1)
    assert len(model.suspects) <= 1  # a bar may lie far from the other seven
    assert model.predict(new).mean() <= 0.15
    assert model.predict(stained(new)).all()


def test_only_symmetries_that_the_good_pictures_show_are_used(caplog):
    good = parts(12)
    good[:, :, :20] = good[:, :, :20] // 4 + np.uint8([0, 120, 0])
    good[:, :, 10:20:2] = 255
    with caplog.at_level("INFO", "principals"):
        pretrained(good, tolerance=0)
    assert "top-bottom flips" in caplog.text
    assert "left-right" not in caplog.text


@pytest.mark.parametrize(
    ("stored", "seen"),
    [((28, 28), (98, 98)), ((320, 320), (364, 364)), ((3000, 4000), (784, 1036))],
)
def test_the_working_size_follows_the_data(stored, seen):
    assert Pretrained.plan(Request("pretrained", "local", 3, stored)).seen_size == seen


def test_a_large_picture_is_cut_into_tiles_that_go_back_in_place(monkeypatch):
    monkeypatch.setattr("principals.methods.pretrained.backbones.dinov2.TILE_CELLS", 60)
    model = pretrained(parts(8), size=None)
    assert model.scorer.backbone.tiles == (2, 2)
    for top, left in ((6, 70), (46, 10)):
        (verdict,) = model.verdicts(stained(parts(1, seed=1), top, left))
        box = verdict.regions[0].box
        assert box[0] < left + 6 < box[2]
        assert box[1] < top + 6 < box[3]


needs_bfloat16 = pytest.mark.skipif(
    quick_type(DEVICE) != torch.bfloat16, reason="this device scores in float32 anyway"
)


@needs_bfloat16
def test_a_model_whose_scores_bfloat16_would_move_does_not_use_it(tmp_path):
    """An offset in the features makes their rounding larger than their differences."""
    model, x = pretrained(parts(12), backbone=write_dinov2(tmp_path, offset=1)), floats(parts(3, 1))
    with only_float32():
        plain = model.scorer(x)
    assert torch.equal(model.scorer(x), plain)


@needs_bfloat16
def test_close_calls_are_settled_in_float32(monkeypatch):
    # This small backbone rounds more than a real one.
    monkeypatch.setattr("principals.methods.pretrained.learning.DOUBTS", (20, 100))
    model, good = pretrained(parts(12)), parts(1, seed=1)
    x = floats(good).lerp(floats(stained(good)), torch.linspace(0, 1, 60).view(-1, 1, 1, 1))
    quick = model.scorer(x)
    with only_float32():
        plain = model.scorer(x)
    close = (plain - model.threshold).abs() < 10
    assert close.any()
    assert_close(quick[close], plain[close], atol=1e-2, rtol=0)
    assert (quick - plain).abs().max() > 1e-2
    assert torch.equal(quick > model.threshold, plain > model.threshold)


def test_the_coreset_leaves_no_row_far_away():
    rows = torch.randn(20_000, 8, generator=torch.Generator().manual_seed(0))
    rows[::400] *= 6
    with seeded(0, rows.device):
        chosen = bank.coreset(rows, 4096)
    assert len(chosen.unique()) == 4096
    assert bank.distances(rows, rows[chosen]).max() < bank.distances(rows, rows[:4096]).max() / 2


def test_scoring_needs_neither_the_backbones_folder_nor_the_hub(model, monkeypatch, tmp_path):
    model.save(tmp_path / "model")
    monkeypatch.setattr(hub, "fetch", None)
    assert np.array_equal(
        principals.load(tmp_path / "model").score(parts(2)), model.score(parts(2))
    )


def test_with_no_network_fit_names_both_ways_out(tmp_path):
    with socket.socket() as closed:  # bound, but not listening
        closed.bind(("127.0.0.1", 0))
        env = {
            "HF_HOME": str(tmp_path),
            "HF_ENDPOINT": f"http://127.0.0.1:{closed.getsockname()[1]}",
        }
        good = write_images(tmp_path / "good", parts(8))
        command = [sys.executable, "-m", "principals", "fit", good, "-o", tmp_path / "model"]
        run = subprocess.run(command, env=env, capture_output=True, text=True, timeout=120)
    assert run.returncode == 2
    assert "--backbone FOLDER" in run.stderr
    assert "--method certified" in run.stderr
    assert "Traceback" not in run.stderr


@pytest.mark.parametrize(
    ("files", "cause"),
    [
        ({}, "has no config.json"),
        ({"config.json": "{", "model.safetensors": ""}, "damaged"),
        ({"config.json": '{"model_type": "bert"}', "model.safetensors": ""}, "type of backbone"),
        ({"config.json": '{"model_type": "resnet"}', "model.safetensors": "x"}, "damaged"),
    ],
)
def test_a_bad_backbone_folder_is_explained(files, cause, tmp_path):
    for name, text in files.items():
        (tmp_path / name).write_text(text)
    with pytest.raises(PrincipalsError, match=cause):
        pretrained(rings(8), backbone=tmp_path)
