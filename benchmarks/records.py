"""Every measured result, in one file: records.jsonl.

Each line is JSON with a `group`, a `key` and the `record`. Putting a record replaces any earlier
one with that group and key. Scripts may run side by side, since each change holds a lock.
"""

import fcntl
import json
import os
from contextlib import contextmanager
from pathlib import Path

from principals.data.folders import natural
from principals.support import storage

FILE = Path(__file__).with_suffix(".jsonl")


def read(group):
    """The records of one group, by key."""
    return {key: record for (own, key), record in _all().items() if own == group}


def put(group, key, record):
    """Add one record, or replace it."""
    with _changing() as found:
        found[group, key] = record


def drop(group, *keys):
    """Remove some records."""
    with _changing() as found:
        for key in keys:
            del found[group, key]


def _all():
    lines = FILE.read_text(encoding="utf-8").splitlines() if FILE.exists() else []
    return {(line["group"], line["key"]): line["record"] for line in map(json.loads, lines)}


@contextmanager
def _changing():
    folder = os.open(FILE.parent, os.O_RDONLY)  # the file itself is replaced, so it holds no lock
    try:
        fcntl.flock(folder, fcntl.LOCK_EX)
        yield (found := _all())
        names = sorted(found, key=lambda name: natural(" ".join(name)))
        lines = ({"group": group, "key": key, "record": found[group, key]} for group, key in names)
        storage.write_text(FILE, "".join(json.dumps(line) + "\n" for line in lines))
    finally:
        os.close(folder)
