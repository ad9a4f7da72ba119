import itertools

import numpy as np
import pytest
from made_up import floats, footage, write_images, write_video

import principals
from principals import Alarms, PrincipalsError
from principals.data import splits
from principals.data.discovery import find
from principals.data.labels import label_clips

CLIP = footage(30, seed=20)


def test_a_window_is_causal_and_starts_on_the_first_frame(video_model):
    scores = video_model.score(CLIP)
    for frame, past in ((2, (0, 0)), (5, (0, 2)), (20, (14, 17))):
        window = floats(CLIP[[*past, frame]]).reshape(1, 9, 48, 64)
        scorer = video_model.scorer if frame > 5 else video_model.scorer.warmup()
        assert scorer(window).item() == pytest.approx(scores[frame], abs=1e-4)
    assert not video_model.predict(CLIP)[:6].any()


def test_files_frames_rotation_and_streams_score_alike(video_model, tmp_path):
    forms = [
        write_video(tmp_path / "clip.MOV", CLIP),
        write_video(tmp_path / "clip.mkv", CLIP),
        write_video(tmp_path / "phone.mov", np.rot90(CLIP, -1, (1, 2)), rotation=90),
        write_images(tmp_path / "frames", CLIP),
        iter(CLIP),
    ]
    for form in forms:
        assert video_model.score(form) == pytest.approx(video_model.score(CLIP), abs=1e-3)


def test_a_window_spans_the_same_time_at_any_frame_rate(video_model, tmp_path):
    doubled = write_video(tmp_path / "clip.mov", CLIP.repeat(2, 0), fps=20)
    assert video_model.score(doubled)[::2] == pytest.approx(video_model.score(CLIP), abs=1e-3)


def test_an_endless_stream_is_scored_frame_by_frame(video_model):
    taken = itertools.count()
    feed = (CLIP[next(taken) % 30] for _ in itertools.count())
    verdicts = list(itertools.islice(video_model.verdicts(feed), 40))
    assert (verdicts[-1].frame, verdicts[-1].time, next(taken)) == (39, 3.9, 40)


@pytest.mark.parametrize("event", ["speed", "frozen feed", "left object"])
def test_what_is_flagged(event, video_model):
    left = CLIP.copy()
    left[:, 12:22, 20:30] = 255
    clips = {"speed": footage(30, 20, speed=3), "frozen feed": CLIP[[5] * 30], "left object": left}
    assert video_model.predict(CLIP).mean() < 0.2
    assert video_model.predict(clips[event])[8:].mean() > 0.8


def test_score_lists_frames_and_intervals(video_model, cli, tmp_path):
    video_model.save(tmp_path / "model")
    clip = write_video(tmp_path / "clip.mov", CLIP[[*range(15), *[14] * 15]])
    run = cli("score", tmp_path / "model", clip, "--format", "jsonl")
    assert [(row["frame"], row["time"]) for row in run.rows] == [(n, n / 10) for n in range(30)]
    assert "-29, " in run.err
    assert "interval" not in cli("score", tmp_path / "model", clip, "--min-duration", 5).out
    assert "alarms per hour" in cli("info", tmp_path / "model").out


def test_short_runs_raise_no_alarm():
    alarms = Alarms(min_seconds=0.3)
    for clip, frame in [("a", 0), ("a", 1), ("a", 3), ("a", 4), ("a", 5), ("b", 6)]:
        alarms.flag(clip, frame, frame / 10, (frame + 1) / 10, frame)
    assert [(run.first_frame, run.last_frame, run.peak) for run in alarms.intervals] == [(3, 5, 5)]


@pytest.mark.parametrize("name", ["clip.mov", "clip.mkv", "clip.avi"])
def test_a_truncated_video_is_reported(name, video_model, tmp_path):
    path = write_video(
        tmp_path / name, CLIP, options={"movflags": "faststart"} if "mov" in name else None
    )
    path.write_bytes(path.read_bytes()[: path.stat().st_size // 2])
    with pytest.raises(PrincipalsError, match="truncated"):
        video_model.score(path)


@pytest.mark.parametrize("name", ["clip.mov", "clip.mkv", "clip.avi"])
def test_a_video_cut_anywhere_in_its_header_is_refused(name, video_model, tmp_path):
    options = {"movflags": "faststart"} if "mov" in name else None
    path = write_video(tmp_path / name, CLIP, options=options)
    whole = path.read_bytes()
    for length in range(0, 1200, 17):
        path.write_bytes(whole[:length])
        with pytest.raises(PrincipalsError):
            video_model.score(path)


def test_a_playlist_named_like_a_video_is_not_followed(video_model, tmp_path):
    write_video(tmp_path / "real.mov", CLIP)
    (tmp_path / "list.mp4").write_text("ffconcat version 1.0\nfile real.mov\n")
    with pytest.raises(PrincipalsError, match="not a video"):
        video_model.score(tmp_path / "list.mp4")


def test_folders_of_frames_are_recognised(tmp_path):
    model = principals.fit(write_images(tmp_path, footage(60)), method="ae", steps=2)
    assert (model.spec.kind, model.input_spec.lags) == ("video", (0.0,))


@pytest.mark.parametrize("clips", [1, 2, 6])
def test_held_out_frames_have_no_neighbours_in_training(clips):
    sources = find([np.zeros((600, 1, 8, 8), np.uint8)] * clips, fps=10)
    for at, source in enumerate(sources):
        source.name = str(at)
    train, held = splits.hold_out_footage(sources, 10_000, 1, np.random.default_rng(0))
    assert 0.1 < splits.size(held) / (600 * clips) < 0.3
    for a, b in itertools.product(train, held):
        assert a.name != b.name or np.abs(np.subtract.outer(a.only, b.only)).min() > 10


def labels(tmp_path, text):
    clips = find([write_images(tmp_path / name, CLIP[:6]) for name in ("01", "a b")], fps=10)
    (tmp_path / "labels.csv").write_bytes(text if isinstance(text, bytes) else text.encode())
    return [
        clip.anomalous.nonzero()[0].tolist() for clip in label_clips(clips, tmp_path / "labels.csv")
    ]


@pytest.mark.parametrize(
    "text",
    [
        "video,first_frame,last_frame\n01,2,4\n",
        '\ufeffVideo;First Frame;Last Frame;note\r\n"01";2,0;4,0;bike\r\n;;;\r\n',
        "sep=\t\nMarch\n\nlast_frame\tvideo\tfirst_frame\n 4 \t1\t2.0\n\ta b\t\n",
        "video, first_frame, last_frame\n01, 2, 2\n01, 3, 4",
    ],
)
def test_label_files_as_spreadsheets_save_them(text, tmp_path):
    assert labels(tmp_path, text) == [[2, 3, 4], []]


@pytest.mark.parametrize(
    ("row", "cause"),
    [
        (b"02,1,2", "line 2: '02' names 0 of the videos"),
        (b"01,4,6", "frames run from 0 to 5"),
        (b"01,1.000,2", "'1.000' is not a frame number"),
        (b"caf\xe9,1,2", "not UTF-8"),
    ],
)
def test_doubtful_labels_are_refused(row, cause, tmp_path):
    with pytest.raises(PrincipalsError, match=cause):
        labels(tmp_path, b"video,first_frame,last_frame\n" + row)
