"""The HTTP service, over real connections on loopback."""

import http.client
import io
import json
import re
import shutil
import signal
import socket
import struct
import subprocess
import sys
import threading
import time
import zlib
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing, contextmanager
from typing import NamedTuple

import numpy as np
import pytest
from made_up import footage, parts, stained, write_video
from PIL import Image
from running import encoded, started

from principals import PrincipalsError

uvicorn = pytest.importorskip("uvicorn")

from principals.serving import create_app, judging, uploads  # noqa: E402

GOOD, BAD = encoded(parts(1, 1)[0]), encoded(stained(parts(1, 2))[0])
TOKEN = "a-long-enough-token"
FORM = {"Content-Type": "multipart/form-data; boundary=b"}


class Answer(NamedTuple):
    status: int
    body: bytes
    headers: http.client.HTTPMessage

    @property
    def json(self):
        return json.loads(self.body)


def connect(port):
    return closing(http.client.HTTPConnection("127.0.0.1", port, timeout=60))


def ask(port, address, body=None, headers=None):
    with connect(port) as link:
        link.request("GET" if body is None else "POST", address, body, headers or {})
        answer = link.getresponse()
        return Answer(answer.status, answer.read(), answer.headers)


def form(*files):
    head = b'--b\r\nContent-Disposition: form-data; name="file"; filename="%s"\r\n\r\n'
    return b"".join(head % name + content + b"\r\n" for name, content in files) + b"--b--\r\n"


@contextmanager
def running(app):
    server = uvicorn.Server(uvicorn.Config(app, log_config=None, ws="none"))
    with socket.create_server(("127.0.0.1", 0)) as listener:
        thread = threading.Thread(target=server.run, args=[[listener]])
        thread.start()
        try:
            yield listener.getsockname()[1]
        finally:
            server.should_exit = True
            thread.join()


@pytest.fixture(scope="module")
def port(local_model):
    with running(create_app(local_model, max_upload=0.1)) as port:
        yield port


@pytest.fixture(scope="module")
def locked(local_model):
    with running(create_app(local_model, TOKEN)) as port:
        yield port


def test_sixteen_clients_get_the_rows_that_score_gives(port, cli, line):
    files = sorted(line.glob("*/*.png"))
    score = ("score", line / "model.safetensors", "--format", "jsonl")
    rows = [cli(*score, file).rows[0] for file in files]

    def post(at):
        path = files[at % len(files)]
        if at % 5 % 2:
            return ask(port, "/score", form((bytes(path), path.read_bytes())), FORM).json
        return ask(port, f"/score?name={path}", path.read_bytes()).json

    with ThreadPoolExecutor(16) as clients:
        assert list(clients.map(post, range(4 * len(files)))) == 4 * rows


def test_the_overlay(port, local_model):
    answer, (verdict,) = ask(port, "/overlay", BAD), local_model.verdicts(BAD, overlay=True)
    assert np.array_equal(Image.open(io.BytesIO(answer.body)), verdict.overlay)
    assert answer.headers["Principals-Anomalous"] == "true"
    assert float(answer.headers["Principals-Score"]) == verdict.score


def test_health_model_and_metrics(local_model):
    with running(create_app(local_model)) as port:
        assert ask(port, "/health").json == {"status": "ok"}
        assert ask(port, "/model").json["threshold"] == local_model.threshold
        for body in (GOOD, BAD, BAD, b"junk"):
            ask(port, "/score", body)
        lines = ask(port, "/metrics").body.decode().splitlines()
    assert {
        'principals_verdicts_total{verdict="normal"} 1.0',
        'principals_verdicts_total{verdict="anomalous"} 2.0',
        'principals_refusals_total{status="415"} 1.0',
        "principals_request_seconds_count 3.0",
        "principals_pending_requests 0.0",
    } <= set(lines)


def huge_png():
    header = b"IHDR" + struct.pack(">2I", 50_000, 50_000) + GOOD[24:29]
    return GOOD[:12] + header + struct.pack(">I", zlib.crc32(header)) + GOOD[33:]


@pytest.mark.parametrize(
    ("body", "headers", "status", "cause"),
    [
        (b"", {}, 400, "empty"),
        (b"junk", {}, 415, "not an image"),
        (GOOD[:500], {}, 422, "truncated"),
        (huge_png(), {}, 422, "outside the limit"),
        (b"", {"Content-Length": "100001"}, 413, "limit of 0.1 MB"),  # before any of it is sent
        ([GOOD, bytes(100_000)], {}, 413, "limit of 0.1 MB"),  # in chunks, with no length
        ([form((b"a", bytes(100_001)))], FORM, 413, "limit of 0.1 MB"),
        (form((b"a", GOOD), (b"b", BAD)), FORM, 400, "one picture"),
        (form((b"a", GOOD))[:500], FORM, 400, "one picture"),
        (b"junk", FORM, 400, "one picture"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_bad_upload_gets_a_clear_refusal(body, headers, status, cause, port):
    answer = ask(port, "/score", body, headers)
    assert (answer.status, list(answer.json)) == (status, ["error"])
    assert cause in answer.json["error"]


def test_no_path_is_read_and_no_video_is_opened(port, line, tmp_path):
    path = line / "bad/0.png"
    video = write_video(tmp_path / "a.mkv", footage(2)).read_bytes()
    for body in (bytes(path), json.dumps({"path": str(path)}), video):
        assert ask(port, "/score", body).status == 415
    assert ask(port, f"/score?name={path}&path={path}", b"").status == 400
    assert not ask(port, "/score", form((bytes(path), GOOD)), FORM).json["anomalous"]


def test_a_stalled_upload_and_a_full_queue_are_refused(port, monkeypatch):
    with monkeypatch.context() as patch:
        patch.setattr(uploads, "UPLOAD_SECONDS", 0.05)
        assert ask(port, "/score", GOOD[:9], {"Content-Length": "99"}).status == 408
    monkeypatch.setattr(judging, "MOST_PENDING", 1)
    with connect(port) as slow:
        slow.request("POST", "/score", GOOD[:9], {"Content-Length": str(len(GOOD))})
        while b"\nprincipals_pending_requests 1" not in ask(port, "/metrics").body:
            time.sleep(0.01)
        assert ask(port, "/score", GOOD).status == 503
        slow.send(GOOD[9:])
        assert slow.getresponse().status == 200


@pytest.mark.parametrize(
    ("headers", "status"),
    [
        ({"Host": "localhost:1", "Origin": "http://localhost:1"}, 200),
        ({"Host": "[::1]:1"}, 200),
        ({"Host": "rebound.example:1", "Origin": "http://rebound.example:1"}, 403),
        ({"Host": "127.0.0.1.example"}, 403),
        ({"Origin": "http://other.example"}, 403),
        ({"Origin": "http://127.0.0.1:1"}, 403),
        ({"Origin": "null"}, 403),
        ({"X-Forwarded-For": "192.0.2.1"}, 403),
    ],
)
def test_with_no_token_other_sites_are_refused(headers, status, port):
    assert ask(port, "/score", GOOD, headers).status == status
    assert ask(port, "/model", None, headers).status == status


def test_a_token_guards_all_but_health_and_the_page(locked):
    routes = [("/score", GOOD), ("/overlay", GOOD), ("/model", None), ("/metrics", None)]
    for given, status in [("", 401), (f"Bearer {TOKEN}é", 401), (f"Bearer {TOKEN}", 200)]:
        headers = {"Authorization": given, "Host": "line.example"}
        assert {ask(locked, *route, headers).status for route in routes} == {status}
    assert [ask(locked, address).status for address in ("/", "/health")] == [200, 200]


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        (["--host", "0.0.0.0"], "needs a token"),
        (["--host", ""], "needs a token"),
        (["--token", "short"], "16 or more"),
        (["--max-upload", "0"], "more than 0 MB"),
        ([], "cannot listen"),
    ],
)
def test_what_cannot_be_served_gets_one_line(options, cause, port, cli, line, monkeypatch):
    monkeypatch.delenv("PRINCIPALS_TOKEN", raising=False)
    run = cli("serve", line / "model.safetensors", "--port", port, *options)
    assert (run.status, run.err.count("\n")) == (2, 1)
    assert cause in run.err


def test_a_model_of_motion_is_not_served(video_model):
    with pytest.raises(PrincipalsError, match="compares frames"):
        create_app(video_model)


def test_a_missing_extra_says_what_to_install():
    code = "import sys; sys.modules['fastapi'] = None; from principals.cli import run; run()"
    run = subprocess.run([sys.executable, "-c", code, "serve", "m"], capture_output=True, text=True)
    assert (run.returncode, run.stderr.count("\n")) == (2, 1)
    assert "pip install '.[serve]'" in run.stderr


def test_sigterm_lets_a_request_finish(line):
    with started("serve", line / "model.safetensors", "--port", 0, "--threshold", 1e6) as process:
        port = int(
            re.fullmatch(r"serving on http://127.0.0.1:(\d+)\n", process.stderr.readline())[1]
        )
        with connect(port) as slow, connect(port) as idle:
            slow.request("POST", "/score", BAD[:9], {"Content-Length": str(len(BAD))})
            idle.request("GET", "/health")
            idle.getresponse().read()
            process.send_signal(signal.SIGTERM)
            assert idle.sock.recv(1) == b""  # it has begun to shut down
            slow.send(BAD[9:])
            assert json.load(slow.getresponse())["threshold"] == 1e6
        assert process.communicate() == ("", "")
    assert process.returncode == 0


DROP = """([name, bytes]) => {
  const dataTransfer = new DataTransfer();
  dataTransfer.items.add(new File([new Uint8Array(bytes)], name));
  document.getElementById("drop").dispatchEvent(
    new DragEvent("drop", { dataTransfer, bubbles: true, cancelable: true }));
}"""


@pytest.mark.skipif(not shutil.which("chromium"), reason="needs Chromium")
def test_the_page_in_a_browser(port, locked, line):
    api, name = pytest.importorskip("playwright.sync_api"), "<b id=bold>.png"
    with api.sync_playwright() as tool:
        page = tool.chromium.launch(executable_path=shutil.which("chromium")).new_page()
        verdict, overlay = (
            api.expect(page.locator("#verdict")),
            api.expect(page.locator("#overlay")),
        )
        page.goto(f"http://127.0.0.1:{port}/")
        page.evaluate(DROP, [name, list(BAD)])
        verdict.to_contain_text("Anomalous: ")
        overlay.to_have_js_property("naturalWidth", 96)
        assert name in page.inner_text("#details")
        page.evaluate(DROP, [name, list(BAD[:500])])
        verdict.to_contain_text("No verdict: this PNG file is truncated")
        overlay.to_be_hidden()
        page.goto(f"http://127.0.0.1:{locked}/")
        page.fill("#token", TOKEN)
        page.set_input_files("#file", line / "bad/0.png")
        verdict.to_contain_text("Anomalous: ")
