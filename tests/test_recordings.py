"""Recordings as cameras write them give the frames, pixels and times that were put in."""

import io
from fractions import Fraction

import av
import numpy as np
import pytest
from made_up import footage
from PIL import Image

import principals
from principals import Failure, PrincipalsError
from principals.data.discovery import find
from principals.data.reader import loaded

CLIP = footage(30, seed=3)
TENTHS = np.arange(30) / 10
SHORT_GROUPS = {"g": "10", "bf": "0", "sc_threshold": "0"}
QUIET = {"x265-params": "log-level=none:pools=none"}


@pytest.fixture(scope="module")
def model():
    return principals.fit(footage(60), method="certified", fps=10, steps=1, size=32)


def record(path, frames=CLIP, codec="libx264", layout="yuv420p", rate=10, stamps=None, **more):
    """`more` has the encoder's `options`, a `setup` of the stream, and packets to `skip`."""
    form = {".264": "h264", ".h265": "hevc", ".dav": "mpegts"}.get(path.suffix)
    with av.open(str(path), "w", format=form) as file:
        stream = file.add_stream(codec, rate=rate, options=more.get("options", {}))
        (stream.cctx.height, stream.cctx.width), stream.cctx.pix_fmt = frames.shape[1:3], layout
        more.get("setup", id)(stream)
        packets = []
        for at, values in enumerate(frames):
            source = "rgb24" if values.ndim == 3 else "gray16le"
            source = "rgb48le" if values.ndim == 3 and values.itemsize == 2 else source
            frame = av.VideoFrame.from_ndarray(np.ascontiguousarray(values), format=source)
            frame.pts = at if stamps is None else int(stamps[at])
            packets += stream.encode(frame)
        file.mux((packets + stream.encode())[more.get("skip", 0) :])
    return path


def read(path, **options):
    """Times, pixels as (N, H, W, C), and failures."""
    (source,) = find(path, **options)
    results = list(loaded(source, source.every_index()))
    frames = [result for result in results if not isinstance(result, Failure)]
    assert source.total() == len(frames)
    pixels = np.stack([values.permute(1, 2, 0) for _, values in frames])
    return [picture.time for picture, _ in frames], pixels, results[len(frames) :]


def check(path, times=TENTHS, frames=CLIP):
    found, pixels, failures = read(path)
    assert failures == []
    assert found == pytest.approx(times, abs=1e-6)
    assert np.abs(pixels.astype(int) - frames).mean() < 5
    assert find(path)[0].rate() == pytest.approx(1 / np.median(np.diff(times)))


WHOLE = {
    "raw.264": {},
    "raw.h265": {"codec": "libx265", "options": QUIET},
    "b-frames.avi": {"options": {"bf": "2", "b_strategy": "0"}},
    "mpeg4.avi": {"codec": "mpeg4", "options": {"bf": "2"}},
    "ticks.avi": {"rate": 600, "stamps": 60 * np.arange(30), "options": {"qp": "10"}},
    "wrap.ts": {"stamps": 954422 + np.arange(30)},
    "late.mkv": {"stamps": 500 + np.arange(30)},
    "camcorder.m2ts": {},
    "recorder.dav": {},
    "plain.flv": {},
    "plain.asf": {"codec": "wmv2"},
    "plain.mpg": {"codec": "mpeg2video"},
}


@pytest.mark.parametrize("name", WHOLE)
def test_whole_recordings_are_found_and_timed(name, tmp_path):
    record(tmp_path / name, **WHOLE[name])
    check(tmp_path)


@pytest.mark.parametrize("seed", range(12))
def test_lossless_video_scores_as_its_frames_do(seed, model, tmp_path):
    rng = np.random.default_rng(seed)
    frames = rng.integers(0, 256, (8, *rng.integers(17, 50, 2), 3), np.uint8)
    suffix, codec, layout = [
        (".mov", "png", "rgb24"),
        (".mkv", "ffv1", "bgr0"),
        (".avi", "rawvideo", "bgr24"),
        (".nut", "ffv1", "bgr0"),
        (".mp4", "libx264rgb", "rgb24"),
        (".avi", "utvideo", "gbrp"),
    ][seed % 6]
    options = {"qp": "0"} if "264" in codec else {}
    path = record(tmp_path / f"a{suffix}", frames, codec, layout, options=options)
    for form in (path, path.read_bytes(), io.BytesIO(path.read_bytes())):
        assert model.score(form) == pytest.approx(model.score(frames), abs=1e-4)


@pytest.mark.parametrize("suffix", [".mp4", ".mkv", ".ts"])
def test_a_variable_rate(suffix, tmp_path):
    stamps = np.cumsum([0, *[10] * 20, *[25] * 9])
    path = record(tmp_path / f"a{suffix}", rate=100, stamps=stamps, options={"qp": "10"})
    check(path, stamps / 100)


@pytest.mark.parametrize("start", [0, 36000])
def test_joined_transport_streams_run_on(start, tmp_path):
    first = record(tmp_path / "a.ts").read_bytes()
    second = record(tmp_path / "a.ts", stamps=start + np.arange(30)).read_bytes()
    (tmp_path / "a.ts").write_bytes(first + second)
    check(tmp_path, np.arange(60) / 10, np.concatenate([CLIP, CLIP]))


@pytest.mark.parametrize("suffix", [".mkv", ".ts", ".mp4", ".avi", ".264"])
def test_a_start_between_key_frames(suffix, tmp_path):
    check(record(tmp_path / f"a{suffix}", options=SHORT_GROUPS, skip=4), TENTHS[:20], CLIP[10:])


@pytest.mark.parametrize("scale", [1, 6])
def test_motion_jpeg_says_that_its_rate_is_assumed(scale, tmp_path, caplog):
    frames = CLIP.repeat(scale, 1).repeat(scale, 2)
    with (tmp_path / "a.mjpeg").open("wb") as file:
        for frame in frames:
            Image.fromarray(frame).save(file, "JPEG")
    check(tmp_path, np.arange(30) / 25, frames)
    assert "states no frame rate" in caplog.text


def test_a_given_rate_overrides_the_file(tmp_path):
    assert read(record(tmp_path / "a.mp4"), video_fps=5)[0] == pytest.approx(2 * TENTHS)


@pytest.mark.parametrize("mirror", [False, True])
@pytest.mark.parametrize("turns", range(4))
def test_rotation_and_mirror_flags(turns, mirror, tmp_path):
    def setup(stream):
        stream.set_display_rotation(90 * turns, hflip=mirror)

    path = record(tmp_path / "a.mov", CLIP[:2], "png", "rgb24", setup=setup)
    shown = np.rot90(CLIP[:2], turns, (1, 2))
    assert np.array_equal(read(path)[1], shown[:, :, ::-1] if mirror else shown)


def test_deep_video_keeps_every_bit(tmp_path):
    counts = np.random.default_rng(0).integers(7300, 7700, (3, 20, 30, 3), np.uint16)
    grey = record(tmp_path / "a.mkv", counts[..., 0], "ffv1", "gray16le")
    assert np.array_equal(read(grey)[1], counts[..., :1])
    assert np.array_equal(read(record(tmp_path / "b.mkv", counts, "ffv1", "gbrp16le"))[1], counts)


def test_colour_tags_are_obeyed(tmp_path):
    red = av.VideoFrame.from_ndarray(np.full((32, 32, 3), (200, 30, 30), np.uint8))
    with av.open(str(tmp_path / "a.mp4"), "w") as file:
        stream = file.add_stream("libx264", rate=10, options={"colorspace": "bt709"})
        stream.cctx.height = stream.cctx.width = 32
        file.mux(stream.encode(red.reformat(format="yuv420p", dst_colorspace="ITU709")))
        file.mux(stream.encode())
    assert np.abs(read(tmp_path)[1].astype(int) - (200, 30, 30)).max() <= 4


def test_tags_that_are_not_utf8(tmp_path):
    path = record(tmp_path / "a.avi", setup=lambda s: s.container.metadata.update(title="cafe"))
    path.write_bytes(path.read_bytes().replace(b"cafe", b"caf\xe9"))
    check(path)


def test_frames_after_damage_are_judged(model, tmp_path):
    path = record(tmp_path / "a.mp4", options=SHORT_GROUPS)
    with av.open(str(path)) as file:
        start, size = [(packet.pos, packet.size) for packet in file.demux()][13]
    data = bytearray(path.read_bytes())
    data[start : start + size] = b"\xff" * size
    path.write_bytes(data)
    *verdicts, failure = model.verdicts(path)
    assert [verdict.time for verdict in verdicts] == pytest.approx(np.delete(TENTHS, 13))
    assert "damaged near frame 13" in failure.error


@pytest.mark.parametrize("suffix", [".ts", ".mpg", ".mkv", ".avi", ".flv"])
def test_a_cut_recording_is_judged_as_far_as_it_goes(suffix, model, tmp_path):
    frames = np.random.default_rng(0).integers(0, 256, CLIP.shape, np.uint8)
    path = record(tmp_path / f"a{suffix}", frames, options=SHORT_GROUPS)
    path.write_bytes(path.read_bytes()[: path.stat().st_size // 2 + 5])
    *verdicts, failure = model.verdicts(path)
    assert 10 <= len(verdicts) <= 16
    assert "truncated" in failure.error


def test_footage_too_slow_for_the_window_is_refused(model, tmp_path):
    with pytest.raises(PrincipalsError, match=r"0\.5 frames a second is too low"):
        model.score(record(tmp_path / "a.mp4", rate=Fraction(1, 2)))
    assert len(model.score(record(tmp_path / "b.mp4", rate=5))) == 30
