"""Fits the default model on each task and audits it: the figures of docs/results.md.

    python benchmarks/certified.py mnist:0 mvtec:bottle@8 ped2@1/2 elpv

A task is DATA, then @eps in grey levels, then /seed. Finished tasks are skipped. With no tasks it
prints the table. `elpv` needs the package elpv-dataset, and `elpv-neighbours` is its baseline.
surfaces.py makes `weave`, `mesh`, `wood`, `leather`, `tile` and `turned-bottle`.
"""

import argparse
import re
import sys
import time
from collections import defaultdict
from pathlib import Path
from statistics import fmean

import numpy as np
import records
import torch
from surfaces import surface

import principals
from principals import metrics
from principals.data.named import parse

ROOT = Path(__file__).resolve().parents[1]


def elpv():
    """Grade 0 is normal and grade 1 anomalous. Every fourth normal cell is for testing."""
    from elpv_dataset.utils import load_dataset

    images, grades, _ = load_dataset()
    good = images[grades == 0]
    return np.delete(good, np.s_[::4], 0), good[::4], images[grades == 1]


def neighbours():
    sys.path.append(str(ROOT / "examples"))
    from audit_patchcore import NearestPatch

    train, normal, anomalous = (torch.tensor(part)[:, None] / 255 for part in elpv())
    detector = NearestPatch(train[::2])
    with torch.no_grad():
        scores = torch.cat([detector(x) for x in torch.cat([normal, anomalous]).split(8)])
    return {"clean": metrics.auroc(np.arange(len(scores)) >= len(normal), scores)}


def run(data, eps, seed):
    train, *test = elpv() if data == "elpv" else (data, data) if parse(data) else surface(data)
    start = time.perf_counter()
    model = principals.fit(train, eps=eps and f"{eps}/255", seed=seed)
    seconds = time.perf_counter() - start
    whole = principals.audit(model, *test, attacks=["fgsm"])
    limit = 200 if ":" in data else 30
    sample = principals.audit(model, *test, attacks=["apgd"], steps=20, restarts=1, limit=limit)
    return {
        "eps": round(255 * model.eps, 3),
        "kind": model.spec.kind,
        "images": model.origin.images,
        "clean": whole.auroc.clean,
        "certified": whole.auroc.certified,
        "sample": sample.auroc.values(),
        "pixel": whole.pixel_auroc,
        "detections": whole.detections.values(),
        "false_alarms": whole.false_alarms.values(),
        "seconds": round(seconds),
        "threads": torch.get_num_threads(),
    }


def table(fits):
    groups = defaultdict(list)
    for record in fits:
        if "eps" in record:
            groups[re.sub(r":\d$", "", record["data"]), record["eps"]].append(record)
    print("| Data | eps | Fits | Clean | Certified | Sample: clean, attacked, certified |")
    print("| --- | --: | --: | --- | --- | --- |")
    for (data, eps), group in sorted(groups.items()):
        cells = []
        for name in ("clean", "certified"):
            values = [record[name] for record in group]
            spread = f" ({min(values):.3f} to {max(values):.3f})" if len(values) > 1 else ""
            cells.append(f"{fmean(values):.3f}{spread}")
        sample = ", ".join(f"{value:.3f}" for value in np.mean([r["sample"] for r in group], 0))
        print(f"| {data} | {eps:g}/255 | {len(group)} | {' | '.join(cells)} | {sample} |")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("tasks", nargs="*")
    for task in parser.parse_args().tasks:
        if task not in records.read("certified"):
            data, eps, seed = re.fullmatch(r"([^@/]+)(?:@([\d.]+))?(?:/(\d+))?", task).groups()
            found = neighbours() if data == "elpv-neighbours" else run(data, eps, int(seed or 0))
            records.put("certified", task, {"task": task, "data": data, **found})
    table(records.read("certified").values())
