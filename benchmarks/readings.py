"""Tries other readings of the paper on a ten-class set: docs/paper-results.md.

    python benchmarks/readings.py mnist:4 none
    python benchmarks/readings.py mnist:5 principals --literal-output --resize bicubic

Each model follows the paper's recipe until just after its learning rate first drops. That can take
over an hour, so its weights are kept in runs/readings. Delete them to train it again.
"""

import argparse
from dataclasses import replace
from pathlib import Path

import pages
import records
import torch
import torch.nn.functional as F
from safetensors.torch import load_file, save_file

from principals import metrics
from principals.attacks import AttackConfig, attack
from principals.bench.detectors import SIZE, paper_task
from principals.data import named
from principals.data.reader import stills
from principals.methods import Request, TrainingData
from principals.methods.autoencoder import AutoEncoding
from principals.support import storage

STEPS = 1000
COLUMNS = {"Clean": 0, "PGD": 5, "PGD-10": 10}  # steps of the attack
MODELS = Path("runs/readings")


def task_of(data, resize):
    task = paper_task(data, torch.device("cpu"))
    if resize == "bilinear":
        return task
    stored = torch.cat(list(stills(named.parse(data).train(), torch.clone)))
    train, test = (F.interpolate(x, SIZE, mode=resize).clamp(0, 1) for x in (stored, task.stored))
    return replace(task, train=train, test=test)


def trained(task, file, **options):
    request = Request("ae", "whole", task.train.shape[1], SIZE, SIZE)
    spec = AutoEncoding.plan(request, preset="paper", steps=STEPS, **options)
    if not file.exists():
        weights = spec.fit(TrainingData(task.train, task.eps)).state_dict()
        file.parent.mkdir(parents=True, exist_ok=True)
        with storage.atomic(file) as scratch:
            save_file({name: tensor.contiguous() for name, tensor in weights.items()}, scratch)
    scorer = spec.build().eval().requires_grad_(False)
    scorer.load_state_dict(load_file(file))
    return scorer


def measure(scorer, task):
    """AUROC, by the heading of its column."""
    batches = [*zip(task.test.split(128), task.anomalous.split(128), strict=True)]
    aurocs = {}
    for heading, steps in COLUMNS.items():
        config = replace(AttackConfig.paper(task.eps), steps=steps)
        scores = [
            attack("pgd", scorer, *b, config).scores if steps else scorer(b[0]) for b in batches
        ]
        aurocs[heading] = metrics.auroc(task.anomalous, torch.cat(scores))
    return aurocs


def table():
    lines = [
        f"AUROC after {STEPS:,} steps of the paper preset, at seed 0.",
        "",
        f"| Data | Defence | The decoder ends on | Resize | {' | '.join(COLUMNS)} |",
        "| --- | --- | --- | --- |" + " --: |" * len(COLUMNS),
    ]
    for found in records.read("reading").values():
        output = "Batch norm and ReLU" if found["literal_output"] else "A sigmoid"
        aurocs = found["aurocs"]
        figures = (f"{aurocs[name]:.3f}" if name in aurocs else "not run" for name in COLUMNS)
        cells = found["data"], found["defence"], output, found["resize"], *figures
        lines.append(f"| {' | '.join(cells)} |")
    return "\n".join(lines)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data")
    parser.add_argument("defence")
    parser.add_argument("--literal-output", action="store_true")
    parser.add_argument("--resize", choices=["bilinear", "bicubic", "nearest"], default="bilinear")
    given = parser.parse_args()
    key = " ".join(map(str, vars(given).values()))
    task, file = task_of(given.data, given.resize), MODELS / f"{key}.safetensors"
    scorer = trained(task, file, defence=given.defence, literal_output=given.literal_output)
    records.put("reading", key, vars(given) | {"aurocs": measure(scorer, task)})
    print(text := table())
    pages.put_table("paper-results", "Other readings", text)
    pages.write()
