"""Cameras on loopback, and `principals` in a process of its own."""

import base64
import io
import itertools
import re
import socketserver
import subprocess
import sys
import threading
import time
from contextlib import contextmanager, suppress

import av
from PIL import Image

LOGIN = "admin:hunter2"


@contextmanager
def started(*arguments, **options):
    command = [sys.executable, "-m", "principals", *map(str, arguments)]
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE}
    with subprocess.Popen(command, text=True, **pipes, **options) as process:
        watchdog = threading.Timer(120, process.kill)  # so that a failing test does not hang
        watchdog.start()
        try:
            yield process
        finally:
            watchdog.cancel()
            process.kill()


def encoded(image, form="PNG", **options):
    file = io.BytesIO()
    Image.fromarray(image).save(file, form, **options)
    return file.getvalue()


class _Camera(socketserver.StreamRequestHandler):
    """Each client with the password gets the server's next clip, and is then cut off."""

    def handle(self):
        with suppress(OSError, av.FFmpegError):
            getattr(self, self.server.kind)()

    def request_text(self):
        lines = itertools.takewhile(bytes.strip, iter(self.rfile.readline, b""))
        return b"".join(lines).decode()

    def frames(self):
        for frame in self.server.clips.pop(0):
            yield frame
            time.sleep(self.server.pause)

    def admits(self, media):
        if base64.b64encode(LOGIN.encode()).decode() not in self.request_text():
            self.wfile.write(b'HTTP/1.0 401 No\r\nWWW-Authenticate: Basic realm="x"\r\n\r\n')
            return False
        if not self.server.clips:
            self.wfile.write(b"HTTP/1.0 503 Away\r\n\r\n")
            return False
        self.wfile.write(b"HTTP/1.0 200 OK\r\nContent-Type: %s\r\n\r\n" % media)
        return True

    def mjpeg(self):
        if self.admits(b"multipart/x-mixed-replace;boundary=frame"):
            for frame in self.frames():
                jpeg = b"junk" if frame is None else encoded(frame, "JPEG", quality=100)
                head = b"--frame\r\nContent-Type: image/jpeg\r\nContent-Length: %d\r\n\r\n"
                self.wfile.write(head % len(jpeg) + jpeg + b"\r\n")

    def nut(self):
        """Lossless, and with times, at 10 frames a second."""
        if self.admits(b"application/octet-stream"):
            self.send(self.wfile.write, "nut", "png", "rgb24")

    def rtsp(self):
        sdp = "v=0\r\nm=video 0 RTP/AVP 96\r\na=rtpmap:96 H264/90000\r\na=control:0\r\n"
        extras = {
            "DESCRIBE": f"Content-Type: application/sdp\r\nContent-Length: {len(sdp)}\r\n\r\n{sdp}",
            "SETUP": "Session: 1\r\nTransport: RTP/AVP/TCP;unicast;interleaved=0-1\r\n\r\n",
        }
        while self.server.clips and (request := self.request_text()):
            number, rest = re.search(r"CSeq: \d+", request)[0], extras.get(request.split()[0])
            self.wfile.write(
                f"RTSP/1.0 200 OK\r\n{number}\r\n".encode() + (rest or "\r\n").encode()
            )
            if request.startswith("PLAY"):
                self.send(self.interleave, "rtp", "libx264", "yuv420p", tune="zerolatency")
                return

    def interleave(self, packet):
        is_control = packet[1] == 200
        self.wfile.write(b"$%c%s%s" % (is_control, len(packet).to_bytes(2), packet))

    def send(self, write, form, codec, layout, **options):
        sink = type("Sink", (), {"write": lambda _, data: (write(data), len(data))[1]})()
        settings = {"packetsize": "1400"} if form == "rtp" else {"flush_packets": "1"}
        height, width = self.server.clips[0][0].shape[:2]
        with av.open(sink, "w", format=form, options=settings) as file:
            stream = file.add_stream(codec, rate=10, options=options)
            stream.cctx.height, stream.cctx.width, stream.cctx.pix_fmt = height, width, layout
            for frame in self.frames():
                file.mux(stream.encode(av.VideoFrame.from_ndarray(frame)))
            file.mux(stream.encode())


@contextmanager
def camera(kind, clips, pause=0.0):
    """Yields the URL, with a password in each place where cameras take one."""
    with socketserver.ThreadingTCPServer(("127.0.0.1", 0), _Camera) as server:
        server.kind, server.clips, server.pause = kind, list(clips), pause
        threading.Thread(target=server.serve_forever, args=[0.01]).start()
        scheme, port = "rtsp" if kind == "rtsp" else "http", server.server_address[1]
        try:
            yield f"{scheme}://{LOGIN}@127.0.0.1:{port}/pwd=hunter2/live?key=hunter2"
        finally:
            server.shutdown()
