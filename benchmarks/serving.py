"""Times `principals serve` against the library alone, and follows its memory. It needs Linux.

    OMP_NUM_THREADS=1 python benchmarks/serving.py MODEL FOLDER [REQUESTS]

The service runs in a process of its own. Each picture is judged in turn by the library, in this
process, and by the service, over one kept-alive connection; the added time is the median of those
differences. Then 16 clients send REQUESTS more, of which every tenth is broken and every
twentieth asks for an overlay.
"""

import http.client
import json
import re
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from functools import partial
from itertools import cycle, islice
from pathlib import Path
from statistics import median

import principals
from principals.data.folders import media_files

PAIRS, CLIENTS, STAGES = 300, 16, 5
FORM = {"Content-Type": "multipart/form-data; boundary=a-boundary"}


def post(link, body, address="/score", headers=None):
    link.request("POST", address, body, headers or {})
    answer = link.getresponse()
    return answer.status, answer.read()


def post_form(link, body):
    head = b'--a-boundary\r\nContent-Disposition: form-data; name="file"; filename="a"\r\n\r\n'
    return post(link, head + body + b"\r\n--a-boundary--\r\n", headers=FORM)


def milliseconds(call, *arguments):
    start = time.perf_counter()
    call(*arguments)
    return 1000 * (time.perf_counter() - start)


def latency(model, link, pictures):
    ways = {
        "library": lambda body: json.dumps(next(model.verdicts(body)).row()),
        "raw body": partial(post, link),
        "multipart": partial(post_form, link),
    }
    times = {name: [] for name in ways}
    for body in islice(cycle(pictures), PAIRS):
        for name, way in ways.items():
            times[name].append(milliseconds(way, body))
    for name, own in times.items():
        added = median(a - b for a, b in zip(own, times["library"], strict=True))
        print(f"{name}: {median(own):.2f} ms, which adds {added:.2f} ms")


def refusals(link, picture):
    for name, body in {"no picture": b"junk", "cut short": picture[: len(picture) // 2]}.items():
        spent = median(milliseconds(post, link, body) for _ in range(50))
        print(f"{name}: {post(link, body)[0]} in {spent:.2f} ms")
    oversized = partial(post, link, b"", headers={"Content-Length": str(10**9)})
    print(f"1 GB announced: refused in {milliseconds(oversized):.2f} ms")


def client(connect, pictures, scores, numbers):
    """The largest difference from the library's scores."""
    gap = 0.0
    with connect() as link:
        for number in numbers:
            at = number % len(pictures)
            if number % 10 == 0:
                assert post(link, pictures[at][:200])[0] == 422
            elif number % 20 == 1:
                assert post(link, pictures[at], "/overlay")[0] == 200
            else:
                gap = max(gap, abs(json.loads(post(link, pictures[at])[1])["score"] - scores[at]))
    return gap


def endurance(run_client, pid, requests):
    each = requests // STAGES
    for stage in range(STAGES):
        shares = [range(each * at // CLIENTS, each * (at + 1) // CLIENTS) for at in range(CLIENTS)]
        start = time.perf_counter()
        with ThreadPoolExecutor(CLIENTS) as pool:
            gap = max(pool.map(run_client, shares))
        rate = each / (time.perf_counter() - start)
        resident = int(re.search(r"VmRSS:\s*(\d+)", Path(f"/proc/{pid}/status").read_text())[1])
        print(
            f"after {each * (stage + 1)} requests: {resident / 1024:.1f} MiB, "
            f"{rate:.0f} a second, scores differ by {gap:.1g}"
        )


def main(model_path, folder, requests=10_000):
    model = principals.load(model_path, "cpu")
    pictures = [path.read_bytes() for path in media_files(Path(folder))]
    scores = [next(model.verdicts(picture)).score for picture in pictures]
    print(f"{model}; scores in batches differ by {abs(model.score(folder) - scores).max():.1g}")
    command = [sys.executable, "-m", "principals", "serve", model_path, "--port=0", "--device=cpu"]
    with subprocess.Popen(command, stderr=subprocess.PIPE, text=True) as service:
        try:
            port = int(service.stderr.readline().rpartition(":")[2])

            def connect():
                return closing(http.client.HTTPConnection("127.0.0.1", port))

            with connect() as link:
                latency(model, link, pictures)
                refusals(link, pictures[0])
            endurance(partial(client, connect, pictures, scores), service.pid, int(requests))
        finally:
            service.terminate()


if __name__ == "__main__":
    main(*sys.argv[1:])
