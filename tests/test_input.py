"""What training shows about the input is kept, and input of another sort is named."""

import json
from dataclasses import asdict

import numpy as np
import pytest
import torch
from made_up import footage, parts, rings, write_images, write_video

from principals import PrincipalsError
from principals.data.discovery import find
from principals.data.input_spec import InputSpec
from principals.data.reader import batches, readable
from principals.data.sources import Failure, InMemory
from principals.data.survey import learn_input, looks_like_frames, survey

EPS = 2 / 255
COLOUR = parts(20)
GREY = COLOUR[..., 0]
THERMAL = GREY * np.uint16(2) + np.uint16(29000)


def learned(data, bit_depth=None):
    sources = find(data)
    spec = learn_input(InputSpec(), sources, survey(sources).channels, (32, 48), EPS, bit_depth)
    assert InputSpec.from_json(json.loads(json.dumps(asdict(spec)))) == spec
    return spec


def read(spec, data):
    found = list(readable(batches(find(data), spec, lambda x: x)))
    pixels = torch.cat([batch.pixels for batch in found]).numpy()
    return pixels, [item.mismatch for batch in found for item in batch.items]


@pytest.mark.parametrize(
    "data",
    [THERMAL, GREY / 10 + 10, GREY * 1e-7 - 1e-3, GREY.astype("i2") - 1000, GREY * np.int32(1000)],
    ids=["counts", "degrees", "tiny", "signed", "32 bits"],
)
def test_a_narrow_range_is_spread_out_with_headroom(data):
    spec = learned(data)
    pixels, causes = read(spec, data)
    assert not any(causes)
    assert 0.02 < pixels.min() < 0.2
    assert 0.8 < pixels.max() < 0.98
    hot = data[0].copy()
    hot[5:9, 5:9] = data.max() + (data.max() - data.min())
    pixels, (cause,) = read(spec, hot)
    assert (pixels[0, 0, 5:9, 5:9] == 1).all()
    assert "beyond the model's range" in cause


@pytest.mark.parametrize("data", [THERMAL, GREY * np.uint16(16)], ids=["thermal", "12 bits"])
def test_stuck_pixels_and_an_odd_picture_do_not_move_the_range(data):
    faulty = data.copy()
    faulty[:, 3, 3], faulty[:, 9:11, 9:11], faulty[:, :, 50] = 65535, 0, 65535
    faulty[7] = 65535
    spec = learned(faulty)
    assert spec.levels == pytest.approx(learned(data).levels, abs=10)
    assert read(spec, faulty[:7])[1] == [None] * 7


def test_a_small_hot_part_of_every_picture_is_within_the_range():
    data = THERMAL.copy()
    data[:, 4:7, 4:7] = 31000
    assert read(learned(data), data)[0].max() < 0.9


def test_a_filled_or_given_depth_is_the_range_and_unit_floats_need_none():
    assert learned(GREY * np.uint16(16)).levels == (0, 4095)
    assert learned(GREY * np.uint16(2), bit_depth=14).levels == (0, 16383)
    assert learned([GREY, GREY // 4 * np.uint16(257)]).levels == (0, 16383)
    assert learned(GREY / 2550).levels is None
    with pytest.raises(PrincipalsError, match="12 bits cannot hold"):
        learned(THERMAL, bit_depth=12)


def test_degrees_stay_degrees_on_a_day_near_zero():
    spec = learned(GREY / 5 - 20)
    black, white = spec.levels
    assert read(spec, np.full((64, 96), 0.5))[0] == pytest.approx((0.5 - black) / (white - black))


def test_eps_is_shown_in_the_files_own_units():
    rows = InputSpec(16, levels=(29000, 29510)).summary(EPS)
    assert rows["range"].startswith("29000 to 29510")
    assert rows["eps"] == "2/255 of the range, or 4 in the files' own units"
    assert InputSpec().summary(EPS) == {"range": "0 to 255 (8 bits)", "eps": "2/255"}


def tinted(amount):
    image = GREY[0, ..., None].repeat(3, 2)
    image[20:26, 20:26, 0] += np.uint8(amount)
    return image


@pytest.mark.parametrize(
    ("training", "picture", "cause"),
    [
        (COLOUR, COLOUR[0, ::5, ::5], "far too small: 20x13"),
        (COLOUR, COLOUR[0, ::3, ::3], None),
        (COLOUR, COLOUR[0].repeat(3, 0).repeat(3, 1), None),
        (COLOUR, COLOUR[0, :, ::2], "stretched"),
        (COLOUR, COLOUR[0, :, 4:-4], None),
        ([*COLOUR, COLOUR[0, :, ::2]], COLOUR[0, :, ::2], None),
        (COLOUR, GREY[0], "it is grey"),
        (COLOUR, tinted(0), "it is grey"),
        ([*COLOUR, GREY[0]], GREY[0], None),
        (GREY, tinted(30), "it has colour"),
        (GREY, tinted(8), None),
        (THERMAL, GREY[0], "it is 8-bit"),
        (GREY * np.uint16(16), GREY[0], None),
    ],
)
def test_a_picture_of_another_sort_is_read_and_named(training, picture, cause):
    (found,) = read(learned(training), picture)[1]
    assert cause in found if cause else found is None
    assert read(InputSpec(), picture)[1] == [None]


def test_flattened_images_are_refused():
    with pytest.raises(PrincipalsError, match="flattened"):
        read(learned(GREY), GREY.reshape(20, -1))


def test_three_or_four_planes():
    def count(array, channels):
        return find(array, channels=channels)[0].total()

    stack = rings(4, size=(32, 32))[..., 0]
    assert (count(stack[:3], 1), count(stack, 1), count(stack, None)) == (3, 4, 4)
    assert (count(stack[:3], 3), count(stack[:3], None), count(stack[[0, 0, 0]], 1)) == (1, 1, 1)
    assert count(np.concatenate([stack[:3], np.full_like(stack[:1], 255)]), 1) == 1
    for picture in (COLOUR[0], tinted(30)):
        with pytest.raises(PrincipalsError, match="one colour image or three grey ones"):
            count(picture.transpose(2, 0, 1), 1)


def test_colour_video_that_opens_on_black_is_colour(tmp_path):
    frames = parts(12)
    frames[:5] = 0
    assert survey(find(write_video(tmp_path / "a.mkv", frames))).channels == 3


@pytest.mark.parametrize("burst", [2, 5, 8, 20])
def test_bursts_are_not_video(burst, tmp_path):
    shots = rings(120 // burst).repeat(burst, 0)
    shots += np.random.default_rng(0).integers(0, 2, shots.shape, np.uint8)
    assert not looks_like_frames(find(write_images(tmp_path / "bursts", shots)))
    assert looks_like_frames(find(write_images(tmp_path / "frames", footage(30, burst))))


def spoiled(stack, value):
    stack = stack.copy()
    stack[7, 0, 0] = value
    return stack


@pytest.mark.parametrize(
    "stack",
    [
        COLOUR,
        GREY[::-1],
        THERMAL,
        COLOUR / 255,
        torch.tensor(COLOUR / 255).permute(0, 3, 1, 2).bfloat16(),
        np.concatenate([COLOUR, np.full_like(COLOUR[..., :1], 255)], 3),
        spoiled(COLOUR / 255, np.nan),
        spoiled(COLOUR / 255, 3),
    ],
    ids=["colour", "reversed", "deep", "floats", "tensor", "opaque", "nan", "bright"],
)
@pytest.mark.parametrize(
    "spec", [InputSpec(16), InputSpec(levels=(0, 4))], ids=["fixed", "learned"]
)
def test_a_stack_reads_as_a_list_of_its_pictures_does(stack, spec):
    def rows(images):
        found = []
        for batch in batches([InMemory(name="x", images=images)], spec, torch.clone, most=6):
            if isinstance(batch, Failure):
                found.append(batch)
            else:
                found += [
                    (i[1:], x.tolist()) for i, x in zip(batch.items, batch.pixels, strict=True)
                ]
        return found

    assert len(found := rows(stack)) == len(stack)
    assert found == rows([*stack])
