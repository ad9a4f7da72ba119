"""Events in video, and the annotated video."""

import csv
import io
import shutil

import av
import numpy as np
import pytest
from made_up import footage, write_video
from running import camera

from principals import Alarms, Failure, Verdict
from principals.annotating import annotated_video
from principals.data import live

CLIP = footage(40, 20)
CLIP[10:16, 12:22, 20:30] = CLIP[26:, 12:22, 20:30] = 255  # an object comes, goes and comes back


def play(alarms, pattern, clip="a"):
    """One frame for each character, at 10 a second. Yields its number before adding it."""
    for at, mark in enumerate(pattern):
        yield at
        alarms.add(Verdict(clip, at if mark == "#" else -2, -1, at, at / 10, 10, clip))


@pytest.mark.parametrize(
    ("pattern", "events"),
    [
        ("###..###..#", [(0, 10)]),
        ("###...###", [(0, 2), (6, 8)]),
        ("#.#.##.#.", []),
        ("#.###.#...#", [(2, 6)]),
    ],
)
def test_short_gaps_are_merged_but_flickers_start_nothing(pattern, events):
    alarms = Alarms(min_seconds=0.3, max_gap=0.2)
    list(play(alarms, pattern))
    assert [(event.first_frame, event.last_frame) for event in alarms.intervals] == events


def test_callbacks_come_as_soon_as_each_is_known():
    calls, frame = [], None
    start = lambda event: calls.append(("start", frame, event.first_frame))  # noqa: E731
    end = lambda event: calls.append(("end", frame, event.last_frame))  # noqa: E731
    with Alarms(0.3, 0.2, start, end) as alarms:
        for frame in play(alarms, ".####.#.....###"):  # noqa: B007
            alarms.add(Failure("a", "unreadable"))
        for frame in play(alarms, "###", clip="b"):  # noqa: B007
            pass
    assert calls == [
        *[("start", 3, 1), ("end", 9, 6), ("start", 14, 12), ("end", 0, 14)],
        *[("start", 2, 0), ("end", 2, 2)],
    ]


@pytest.fixture
def score(cli, video_model, tmp_path):
    video_model.save(tmp_path / "model")
    return lambda *arguments: cli("score", tmp_path / "model", *arguments)


def test_events_as_rows(score, tmp_path):
    clip = write_video(tmp_path / "clip.mkv", CLIP)
    frames = score(clip, "--format", "jsonl").rows
    flagged = [row["frame"] for row in frames if row["anomalous"] and row["frame"] >= 10]
    assert score(clip, "--events", "--format", "jsonl").rows == [
        {
            "path": str(clip),
            "first_frame": flagged[0],
            "last_frame": 39,
            "start": flagged[0] / 10,
            "end": 4.0,
            "ongoing": False,
            "peak": max(row["score"] for row in frames),
        }
    ]
    apart = score("missing.mp4", clip, "--events", "--max-gap", 0, "--format", "csv")
    failure, *events = csv.DictReader(io.StringIO(apart.out))
    assert len(events) > 1
    assert (failure["path"], bool(failure["error"]), apart.status) == ("missing.mp4", True, 2)
    assert score(clip, "--events").out.splitlines()[1].startswith("ended")


def test_a_cameras_event_is_announced_when_it_begins(score, monkeypatch):
    monkeypatch.setattr(live, "BACKLOG_SECONDS", 100)
    with camera("nut", [CLIP]) as url:
        rows = score(url, "--events", "--format", "jsonl", "--reconnect", 0).rows
    began, ended = (row for row in rows if "error" not in row)
    assert (began["ongoing"], began["last_frame"] - began["first_frame"]) == (True, 2)
    assert (ended["ongoing"], ended["start"], ended["last_frame"]) == (False, began["start"], 39)


def test_stills_have_no_events(cli, line):
    run = cli("score", line / "model.safetensors", line / "bad", "--events")
    assert (run.status, "needs video" in run.err) == (2, True)


def test_the_annotated_video_marks_the_flagged_frames(score, tmp_path):
    clip, target = write_video(tmp_path / "clip.mkv", CLIP[:, :47, :63]), tmp_path / "out.mp4"
    for _ in range(2):  # it replaces its own kind
        rows = score(clip, "--annotated-video", target, "--format", "jsonl").rows
    with av.open(target) as video:
        frames = list(video.decode(video=0))
    assert [frame.time for frame in frames] == pytest.approx([row["time"] for row in rows])
    bars = np.array([frame.to_ndarray(format="rgb24")[-2].mean(0) for frame in frames])
    assert (bars[:, 0] > bars[:, 2] + 80).tolist() == [row["anomalous"] for row in rows]


def test_the_annotated_video_replaces_nothing_else(score, tmp_path):
    clip = write_video(tmp_path / "clip.mp4", CLIP[:4])
    other = shutil.copy(clip, tmp_path / "other.mp4")
    assert "it is an input" in score(clip, "--annotated-video", clip).err
    assert "will not overwrite" in score(clip, "--annotated-video", other).err
    assert "one video" in score(clip, other, "--annotated-video", tmp_path / "new.mp4").err
    assert score("missing.mp4", "--annotated-video", tmp_path / "new.mp4").status == 2
    assert clip.read_bytes() == other.read_bytes()
    assert sorted(path.name for path in tmp_path.iterdir()) == ["clip.mp4", "model", "other.mp4"]


def test_ctrl_c_keeps_the_video_so_far(video_model, tmp_path):
    def record():
        with annotated_video(tmp_path / "out.mp4") as add:
            for verdict in video_model.verdicts(CLIP[:5], overlay=True):
                add(verdict)
            raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        record()
    with av.open(tmp_path / "out.mp4") as video:
        assert len([*video.decode(video=0)]) == 5
