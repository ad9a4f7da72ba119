"""A file as people really save it scores as its plain twin does, or gets a clear message."""

import io
import os
import struct
import subprocess
import sys
import zlib

import numpy as np
import pytest
import torch
from made_up import parts, rings, write_images
from PIL import Image
from torch.utils.data import DataLoader, TensorDataset

import principals
from principals import PrincipalsError
from principals.data import pixels, reader
from principals.data.discovery import find
from principals.data.input_spec import InputSpec
from principals.data.pixels import open_image, read_image, to_unit

COLOUR = parts(1, seed=4)[0] // 32 * 32  # few enough colours for a palette
GREY = COLOUR[..., 0]


@pytest.fixture(scope="module")
def local_model():
    return principals.fit(parts(20), method="certified", steps=5)


@pytest.fixture(scope="module")
def whole_model():
    return principals.fit(rings(20), method="certified", steps=5)


@pytest.fixture(scope="module")
def saved_model(local_model, tmp_path_factory):
    local_model.save(path := tmp_path_factory.mktemp("model") / "model.safetensors")
    return path


def png(values, depth, colour_type, size=None):
    def chunk(kind, body):
        return (
            struct.pack(">I", len(body)) + kind + body + struct.pack(">I", zlib.crc32(kind + body))
        )

    header = struct.pack(">IIBBBBB", *(size or values.shape[1::-1]), depth, colour_type, 0, 0, 0)
    rows = zlib.compress(b"".join(b"\0" + row.tobytes() for row in values))
    return (
        b"\x89PNG\r\n\x1a\n" + chunk(b"IHDR", header) + chunk(b"IDAT", rows) + chunk(b"IEND", b"")
    )


def turned(path):
    exif = Image.Exif()
    exif[0x0112] = 6
    Image.fromarray(np.rot90(COLOUR)).save(path, exif=exif)


def saver(values, mode=None, **options):
    image = Image.fromarray(values)
    image = image.quantize() if mode == "P" else image.convert(mode) if mode else image
    return lambda path: image.save(path, **options)


TWINS = {
    "rgba.png": (COLOUR, saver(COLOUR, "RGBA")),
    "palette.png": (COLOUR, saver(COLOUR, "P")),
    "cmyk.tif": (COLOUR, saver(COLOUR, "CMYK")),
    "plain.BMP": (COLOUR, saver(COLOUR)),
    "lossless.webp": (COLOUR, saver(COLOUR, lossless=True)),
    "exif.png": (COLOUR, turned),
    "exif.tiff": (COLOUR, turned),
    "деталь 部品 1.PNG": (COLOUR, saver(COLOUR)),
    "deep.png": (
        COLOUR,
        lambda p: p.write_bytes(png((COLOUR * np.uint16(257)).astype(">u2"), 16, 2)),
    ),
    "grey.pgm": (GREY, saver(GREY)),
    "grey-as-rgb.png": (GREY, saver(GREY, "RGB")),
    "grey-alpha.png": (GREY, saver(GREY, "LA")),
    "grey16.png": (GREY, saver(GREY * np.uint16(257))),
    "grey16.tif": (GREY, saver(GREY * np.uint16(257))),
    "grey16-big-endian.tif": (GREY, saver((GREY * np.uint16(257)).astype(">u2"))),
    "float.tif": (GREY, saver(GREY / np.float32(255))),
}


@pytest.mark.parametrize("name", TWINS)
def test_twins_score_alike(name, local_model, whole_model, tmp_path):
    plain, save = TWINS[name]
    save(tmp_path / name)
    for model in (local_model, whole_model):
        assert model.score(tmp_path) == pytest.approx(model.score(plain), rel=1e-4, abs=1e-4)


def test_sixteen_bit_colour_keeps_its_low_bits(tmp_path):
    values = np.arange(24, dtype=">u2").reshape(2, 4, 3) * np.uint16(40)
    (tmp_path / "a.png").write_bytes(png(values.astype(">u2"), 16, 2))
    assert to_unit(read_image(tmp_path / "a.png"), 10).permute(1, 2, 0).numpy() == pytest.approx(
        values / 1023
    )


def test_a_twelve_bit_range_is_fixed_at_fit_time(tmp_path, whole_model):
    deep = (rings(20) * (4095 / 255)).round().astype(np.uint16)
    model = principals.fit(write_images(tmp_path / "good", deep), method="ae", steps=5)
    assert model.input_spec.bit_depth == 12
    assert model.score(deep[:3]) == pytest.approx(model.score(rings(20)[:3]), rel=1e-2)
    assert model.score(deep[0] // 8) == pytest.approx(model.score(rings(20)[0] / 255 / 8), rel=1e-2)
    assert model.score(deep[0] * 4) == pytest.approx(model.score((deep[0] * 4).clip(0, 4095)))
    with pytest.raises(PrincipalsError, match="10- or 12-bit data"):
        whole_model.score(deep[0])


def test_arrays_in_any_usual_form_score_alike(local_model):
    images = parts(2, seed=4)
    first = images.transpose(0, 3, 1, 2)
    forms = [images / 255, first, torch.tensor(first) / 255, [*images], iter(images)]
    for form in (*forms, [Image.fromarray(image) for image in images]):
        assert local_model.score(form) == pytest.approx(local_model.score(images), abs=1e-4)


@pytest.mark.parametrize(
    ("array", "cause"),
    [
        (COLOUR.astype(float), "divide by 255"),
        (COLOUR * np.nan, "NaN"),
        (COLOUR / 255 - 0.5, r"must lie in \[0, 1\]"),
        (COLOUR.astype(int), "not int64"),
        (np.zeros((2, 5, 8, 8), np.uint8), "no axis of 1, 3 or 4"),
        (np.zeros((8, 8, 4), np.uint8), "transparent"),
        (np.zeros(8), "does not hold images"),
        ([], "no images"),
        ({"a": 1}, "cannot read images from a dict"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_bad_arrays_are_refused(array, cause, local_model):
    with pytest.raises(PrincipalsError, match=cause):
        local_model.score(array)


def test_folders_are_read_in_order_without_clutter_at_any_size(local_model, tmp_path):
    write_images(tmp_path, parts(11))
    write_images(tmp_path / "deeper/still", rings(1, size=(32, 800)))
    (tmp_path / "deeper/loop").symlink_to(tmp_path)
    for stray in (".DS_Store", "._a.jpg", "Thumbs.db", "notes.txt"):
        (tmp_path / stray).write_text("not an image")
    names = [v.path.removeprefix(f"{tmp_path}/") for v in local_model.verdicts(tmp_path)]
    assert names == [*(f"{n}.png" for n in range(11)), "deeper/still/0.png"]
    assert local_model.heatmap(tmp_path)[-1].shape == (32, 800)


@pytest.mark.parametrize("suffix", [".png", ".jpg", ".bmp", ".tif", ".webp", ".ppm"])
def test_a_truncated_file_does_not_stop_the_rest(suffix, cli, saved_model, tmp_path):
    write_images(tmp_path, parts(3), suffix)
    broken = tmp_path / f"1{suffix}"
    broken.write_bytes(broken.read_bytes()[: broken.stat().st_size * 3 // 4])
    run = cli("score", saved_model, tmp_path, "--format", "jsonl")
    assert run.status == 2
    assert [("score" in row, "error" in row) for row in run.rows] == [(1, 0), (0, 1), (1, 0)]
    assert str(broken) in run.err


@pytest.mark.parametrize("threads", [1, 8])
def test_read_ahead_is_bounded_in_bytes(threads, tmp_path, monkeypatch):
    images = [*rings(40), *rings(9, size=(64, 64)), *rings(2, size=(200, 200))]
    (source,), held = find(write_images(tmp_path, images)), {}

    def watched(path):
        weight, load = open_image(path)
        return weight, lambda: held.update({int(path.stem): weight}) or load()

    monkeypatch.setattr(pixels, "open_image", watched)
    monkeypatch.setattr(reader, "_AHEAD_BYTES", 50_000)
    monkeypatch.setattr(reader, "_THREADS", threads)
    for at, (picture, _) in enumerate(reader.loaded(source, range(51))):
        assert picture.index == at
        assert sum(held.values()) <= 50_000 or len(held) == 1
        assert at > 0 or len(held) == 40
        del held[at]
    assert at == 50


def test_a_large_picture_shrunk_by_planes_is_the_same(whole_model, monkeypatch):
    convert = whole_model.scorer.frontend.convert
    monkeypatch.setattr(reader, "LARGE_PIXELS", 100)
    whole, by_planes = (
        next(reader.batches(find(COLOUR), InputSpec(), convert, marks=True, shrink=shrink))
        for shrink in (None, convert)
    )
    assert torch.allclose(by_planes.pixels, whole.pixels, atol=1e-6)
    assert by_planes.items[0][1:] == whole.items[0][1:]


def test_bytes_file_objects_and_loaders_are_data(local_model, tmp_path):
    images = parts(7, seed=4)
    encoded = [path.read_bytes() for path in sorted(write_images(tmp_path, images).iterdir())]
    tensors = torch.tensor(images).permute(0, 3, 1, 2)
    labelled = TensorDataset(tensors, torch.zeros(7))
    forms = [
        *(encoded, [*map(io.BytesIO, encoded)], iter(encoded), labelled),
        DataLoader(labelled, batch_size=4),
        DataLoader(tensors, batch_size=4),
        DataLoader([{"image": image, "label": 0} for image in tensors], batch_size=3),
        iter(DataLoader(labelled, batch_size=4)),
    ]
    scores = local_model.score(images)
    for form in forms:
        assert local_model.score(form) == pytest.approx(scores, abs=1e-4)
    with (tmp_path / "0.png").open("rb") as file:
        assert local_model.score(file) == pytest.approx(scores[:1], abs=1e-4)
    shuffled = DataLoader(labelled, 4, shuffle=True, generator=torch.Generator().manual_seed(0))
    assert principals.fit(shuffled, method="ae", steps=1).spec.channels == 3


def test_a_live_feed_outlasts_bad_frames(local_model, caplog):
    alarms, found = principals.Alarms(), []
    for verdict in local_model.verdicts(iter([COLOUR, None, b"junk", COLOUR * np.nan, COLOUR])):
        verdict.record(alarms)
        found.append(isinstance(verdict, principals.Verdict))
    assert found == [True, False, False, False, True]
    assert "cannot read stream[1]" in caplog.text


@pytest.mark.skipif(os.name != "posix", reason="needs links and named pipes")
def test_a_folder_of_oddities(cli, saved_model, tmp_path):
    write_images(tmp_path, parts(1))
    os.mkfifo(tmp_path / "pipe.png")
    os.mkfifo(tmp_path / "pipe.mp4")
    for name in ("self", "self.png"):
        (tmp_path / name).symlink_to(name)
    for name in ("a.txt", "b.TXT", "c.xml", ".hidden"):
        (tmp_path / name).touch()
    run = cli("score", saved_model, tmp_path, "--format", "jsonl")
    assert [row.get("error", "")[:12] for row in run.rows] == [
        *("", "it is a pipe", "it is a pipe", "Too many lev")
    ]
    assert "passed over 4 other files: 2 .txt, 1 .xml, 1 with no suffix" in run.err
    assert run.status == 2


@pytest.mark.skipif(os.name != "posix", reason="Windows reports a closed pipe differently")
def test_an_ascii_console_and_a_closed_pipe(saved_model, tmp_path):
    Image.fromarray(COLOUR).save(tmp_path / "部品.png")
    command = [sys.executable, "-m", "principals", "score", saved_model, tmp_path]
    env = {**os.environ, "PYTHONIOENCODING": "ascii"}
    run = subprocess.run(command, env=env, capture_output=True, text=True)
    assert (run.returncode, run.stdout.split("/")[-1]) == (0, "\\u90e8\\u54c1.png\n")
    reading, writing = os.pipe()
    os.close(reading)
    env["PYTHONUNBUFFERED"] = "1"
    run = subprocess.run(command, env=env, stdout=writing, stderr=subprocess.PIPE)
    os.close(writing)
    assert (run.returncode, run.stderr) == (141, b"")


def test_a_huge_image_is_refused_from_its_header(tmp_path):
    for side in (8000, 60000):
        (tmp_path / "huge.png").write_bytes(png(GREY, 8, 0, size=(side, side)))
        with pytest.raises(PrincipalsError, match="60 million"):
            read_image(tmp_path / "huge.png")
