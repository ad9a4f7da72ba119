"""Input that keeps arriving: watched folders, paths on a pipe, and cameras."""

import io
import json
import os
import queue
import shutil
import signal
import sys
import threading
import time

import av
import pytest
from made_up import footage, parts, stained, write_images, write_video
from running import camera, encoded, started

from principals import Failure, PrincipalsError, feeds
from principals.data import live
from principals.feeds import watching
from principals.support.urls import without_secrets

CLIP = footage(30, 20)
GOOD, BAD = encoded(parts(1, 1)[0]), encoded(stained(parts(1, 2))[0])


@pytest.fixture
def watched(local_model, tmp_path):
    """Watches `tmp_path`, where one file waits. Gives the name and result of the next file."""
    (tmp_path / "old.png").write_bytes(GOOD)
    results, stop = queue.Queue(), threading.Event()
    found = feeds.watch(local_model, tmp_path, settle=0.05, stop=stop)
    thread = threading.Thread(target=lambda: [*map(results.put, found)])
    thread.start()

    def take():
        result = results.get(timeout=30)
        return os.path.relpath(result.path, tmp_path), result

    try:
        assert take()[0] == "old.png"
        yield take
    finally:
        stop.set()
        thread.join()
    assert results.empty()


def test_each_file_is_judged_once_and_again_if_it_is_written_again(watched, tmp_path):
    (tmp_path / "old.png").chmod(0o600)
    for name in (".hidden.png", "notes.txt", "a.png.part"):
        (tmp_path / name).write_bytes(BAD)
    write_images(tmp_path / ".cache", parts(1))
    (tmp_path / "a.png.part").rename(tmp_path / "a.png")
    assert watched()[0] == "a.png"
    write_images(tmp_path / "day/hour", parts(2))
    assert {watched()[0], watched()[0]} == {"day/hour/0.png", "day/hour/1.png"}
    (tmp_path / "old.png").write_bytes(BAD)
    name, verdict = watched()
    assert (name, verdict.anomalous) == ("old.png", True)


def test_a_file_that_stalls_half_way_is_waited_for(watched, tmp_path):
    (tmp_path / "slow.png").write_bytes(BAD[:500])
    (tmp_path / "z.png").write_bytes(GOOD)
    assert watched()[0] == "z.png"
    with (tmp_path / "slow.png").open("ab") as file:
        file.write(BAD[500:])
    name, verdict = watched()
    assert (name, verdict.anomalous) == ("slow.png", True)


@pytest.mark.skipif(sys.platform != "linux", reason="needs leases")
def test_a_file_that_is_still_open_is_waited_for_though_it_decodes(watched, tmp_path):
    with (tmp_path / "open.bmp").open("wb", buffering=0) as file:
        file.write(encoded(parts(1, 1)[0], "BMP"))
        (tmp_path / "z.png").write_bytes(GOOD)
        assert watched()[0] == "z.png"
        file.seek(0)
        file.write(encoded(stained(parts(1, 1))[0], "BMP"))
    assert watched()[1].anomalous


def test_a_file_that_stays_broken_gets_an_error(watched, tmp_path, monkeypatch):
    monkeypatch.setattr(watching, "PATIENCE_SECONDS", 0.1)
    (tmp_path / "cut.png").write_bytes(BAD[:500])
    assert "truncated" in watched()[1].error


def test_watch_prints_each_row_at_once_and_ends_on_sigterm(line, tmp_path):
    (folder := tmp_path / "in").mkdir()
    options = ("--watch", "--format", "jsonl", "--fail-on-anomaly", "--overlays", tmp_path / "out")
    with started("score", line / "model.safetensors", folder, *options) as process:
        assert "watching" in process.stderr.readline()
        (folder / "a.png").write_bytes(BAD)
        assert json.loads(process.stdout.readline())["overlay"] == str(tmp_path / "out/a.png")
        process.send_signal(signal.SIGTERM)
        assert process.communicate() == ("", "1 of 1 flagged, 0 without a verdict\n")
    assert process.returncode == 1


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        (["good/0.png", "--watch"], "no such folder"),
        (["good", "--watch", "--settle", "nan"], "0 s or more"),
        (["good", "--watch", "--overlays", "good/out"], "in a watched folder"),
        (["good", "--watch", "--heatmaps", "good"], "in a watched folder"),
        (["good", "-"], "must be the only DATA"),
        (["file:///dev/null"], "unknown kind of stream"),
    ],
)
def test_impossible_feeds_get_one_line(arguments, cause, cli, line, monkeypatch):
    monkeypatch.chdir(line)
    run = cli("score", "model.safetensors", *arguments)
    assert (run.status, run.err.count("\n")) == (2, 1)
    assert cause in run.err


def piped(monkeypatch, content):
    monkeypatch.setattr(sys, "stdin", io.TextIOWrapper(io.BytesIO(content)))


def test_paths_on_standard_input(cli, line, monkeypatch):
    monkeypatch.chdir(line)
    score = ("score", "model.safetensors", "--format", "jsonl")
    piped(monkeypatch, b"good/0.png\r\n\nmnist\nbad\0http://a:hunter2@127.0.0.1/a.png\ngood/1.png")
    run = cli(*score, "-")
    assert [row for row in run.rows if "error" not in row] == [
        row for data in ("good/0.png", "bad", "good/1.png") for row in cli(*score, data).rows
    ]
    assert [row["path"] for row in run.rows if "error" in row] == ["mnist", "http://127.0.0.1"]
    assert run.status == 2
    for content, cause in [(b"", "no paths"), (GOOD, "must hold paths")]:
        piped(monkeypatch, content)
        assert cause in cli(*score, "-").err


def test_a_path_is_judged_before_the_pipe_closes(local_model, line):
    reading, writing = os.pipe()
    with open(reading, "rb") as pipe, open(writing, "wb", buffering=0) as sender:
        sender.write(bytes(line / "bad/0.png") + b"\nhalf a li")
        assert next(feeds.listed(local_model, pipe)).anomalous


def test_listed_frames_form_one_clip(video_model, tmp_path):
    write_images(tmp_path, CLIP[:9])
    pipe = io.BytesIO("\n".join(str(tmp_path / f"{at}.png") for at in range(9)).encode())
    pipe.read1 = lambda: pipe.readline()
    scores = [verdict.score for verdict in feeds.listed(video_model, pipe)]
    assert scores == pytest.approx(video_model.score(CLIP[:9]), abs=1e-3)


def test_a_camera_scores_as_its_file_does_and_is_reconnected(video_model, monkeypatch):
    monkeypatch.setattr(live, "BACKLOG_SECONDS", 100)
    with camera("nut", [CLIP[:12], CLIP[12:]]) as url:
        found = list(feeds.camera(video_model, url, reconnect=0.5))
    assert [at for at, result in enumerate(found) if isinstance(result, Failure)] == [12, 31]
    verdicts = found[:12] + found[13:31]
    expected = [*video_model.score(CLIP[:12]), *video_model.score(CLIP[12:])]
    assert [verdict.score for verdict in verdicts] == pytest.approx(expected, abs=1e-3)
    times = [verdict.time for verdict in verdicts]
    assert times == sorted(set(times))


def test_a_slow_model_drops_frames_says_so_and_keeps_exact_windows(
    video_model, caplog, monkeypatch
):
    monkeypatch.setattr(live, "BACKLOG_SECONDS", 0.02)
    verdicts = []
    with camera("nut", [CLIP], pause=0.01) as url:
        for result in feeds.camera(video_model, url, reconnect=0):
            verdicts += [] if isinstance(result, Failure) else [result]
            time.sleep(0.1)
    frames = [round(10 * verdict.time) for verdict in verdicts]
    assert frames[-1] == 29
    assert f"dropped {30 - len(frames)} of 30 frames" in caplog.text
    scores = [verdict.score for verdict in verdicts]
    assert scores == pytest.approx(video_model.score(CLIP)[frames], abs=1e-3)


@pytest.mark.parametrize("kind", ["mjpeg", "rtsp"])
def test_score_takes_a_url_and_never_shows_its_password(kind, cli, line, tmp_path):
    outputs = ("--overlays", tmp_path, "--annotated-video", tmp_path / "seen.mp4")
    with camera(kind, [stained(parts(12))], pause=0.02) as url:
        options = ("--format", "jsonl", "--reconnect", 0, *outputs)
        run = cli("score", line / "model.safetensors", url, *options)
    *rows, last = run.rows
    assert rows
    assert all(row["anomalous"] and row["path"] == without_secrets(url) for row in rows)
    assert (last["error"], run.status) == ("the stream stopped", 2)
    assert "hunter2" not in run.out + run.err
    with av.open(tmp_path / "seen.mp4") as video:
        assert len([*video.decode(video=0)]) == len(rows)


def test_damage_in_a_stream_is_reported_and_outlasted(local_model):
    with camera("mjpeg", [[*parts(3), None, *parts(3)]]) as url:
        found = list(feeds.camera(local_model, url, fps=100, reconnect=0))
    errors = [result.error for result in found if isinstance(result, Failure)]
    assert (len(found), errors[0]) == (8, "some of the stream arrived damaged")


def test_errors_never_show_a_password(cli, line, local_model, tmp_path):
    model = line / "model.safetensors"
    with camera("mjpeg", []) as url:
        wrong = url.replace("admin", "guest")
        runs = [cli("score", model, wrong), cli("score", url, model)]
        runs.append(cli("fit", f"{url}.png", "-o", tmp_path / "m"))
        with pytest.raises(PrincipalsError, match="only if") as refusal:
            local_model.score(url)
    assert "401" in runs[0].err
    assert [run.status for run in runs] == [2, 2, 2]
    assert "hunter2" not in str([runs, refusal.value])


@pytest.mark.parametrize(
    ("url", "shown"),
    [
        ("rtsp://me:p@ss@cam:554/live", "rtsp://cam:554"),
        ("rtsp://me:123/456@cam/live", "rtsp://..."),
        ("rtsp://me:secret", "rtsp://..."),
        ("http://[::1]:80?password=a", "http://[::1]:80"),
    ],
)
def test_a_url_is_named_by_its_host(url, shown):
    assert without_secrets(url) == shown


def test_a_video_model_watches_videos_but_not_lone_frames(video_model, tmp_path):
    write_video(tmp_path / "a.mkv", CLIP[:8])
    shutil.copy(write_images(tmp_path / ".frames", CLIP[:1]) / "0.png", tmp_path / "b.png")
    found = feeds.watch(video_model, tmp_path, settle=0)
    assert [next(found).frame for _ in range(8)] == list(range(8))
    assert "needs a video" in next(found).error
