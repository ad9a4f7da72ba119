"""Fits a model on each task and audits it: the figures of docs/results.md.

    python benchmarks/certified.py mnist:0 mvtec:bottle@8 ped2@1/2 elpv [--method paired]

A task is DATA, then @eps in grey levels, then /seed. Finished tasks are skipped. With no tasks it
prints the table. `elpv` needs the package elpv-dataset, and `elpv-neighbours` is its baseline.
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

import principals
from principals import metrics
from principals.data import splits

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


def run_pair(data, eps, seed):
    """With no attack, which takes long on a backbone, and on up to 500 pictures of each label."""
    train, *test = elpv() if data == "elpv" else (data, None, None)
    model = principals.fit(train, method="paired", eps=eps and f"{eps}/255", seed=seed)
    if data != "elpv":
        sources = splits.thin(model.sources(data), 500)
        anomalous = splits.labels(sources)
    else:
        sources, anomalous = test, np.repeat([False, True], [len(side) for side in test])
    verdicts = np.array([*model.verdicts(sources)])
    return {
        "eps": round(255 * model.eps, 3),
        "clean": metrics.auroc(anomalous, [v.score for v in verdicts]),
        "detected": fmean(v.anomalous for v in verdicts[anomalous]),
        "provable": fmean(v.anomalous and v.certified for v in verdicts[anomalous]),
        "false_alarms": fmean(v.anomalous for v in verdicts[~anomalous]),
        "rate": model.calibration.rate,
    }


def run(data, eps, seed):
    train, *test = elpv() if data == "elpv" else (data, data)
    start = time.perf_counter()
    model = principals.fit(train, method="certified", eps=eps and f"{eps}/255", seed=seed)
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


def grouped(fits):
    """By data set and eps."""
    groups = defaultdict(list)
    for record in fits:
        if "eps" in record:
            groups[re.sub(r":\d$", "", record["data"]), record["eps"]].append(record)
    return sorted(groups.items())


def pair_table(fits):
    print("| Data | eps | Fits | Clean | Flagged | Provably | False alarms | Stated rate |")
    print("| --- | --: | --: | --: | --: | --: | --: | --: |")
    for (data, eps), group in grouped(fits):
        names = "clean", "detected", "provable", "false_alarms", "rate"
        clean, *shares = (fmean(record[name] for record in group) for name in names)
        cells = [f"{clean:.3f}", *(f"{share:.1%}" for share in shares)]
        print(f"| {data} | {eps:g}/255 | {len(group)} | {' | '.join(cells)} |")


def table(fits):
    print("| Data | eps | Fits | Clean | Certified | Sample: clean, attacked, certified |")
    print("| --- | --: | --: | --- | --- | --- |")
    for (data, eps), group in grouped(fits):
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
    parser.add_argument("--method", choices=["certified", "paired"], default="certified")
    arguments = parser.parse_args()
    group = arguments.method
    measure, show = (run, table) if group == "certified" else (run_pair, pair_table)
    for task in arguments.tasks:
        if task not in records.read(group):
            data, eps, seed = re.fullmatch(r"([^@/]+)(?:@([\d.]+))?(?:/(\d+))?", task).groups()
            found = (
                neighbours() if data == "elpv-neighbours" else measure(data, eps, int(seed or 0))
            )
            records.put(group, task, {"task": task, "data": data, **found})
    show(records.read(group).values())
