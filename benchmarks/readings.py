"""Tries another reading of the decoder's last layer: docs/paper-results.md.

    python benchmarks/readings.py mnist:4 none
    python benchmarks/readings.py mnist:5 principals --literal-output

Each model follows the paper's recipe until just after its learning rate first drops.
"""

import argparse
from dataclasses import replace

import pages
import records
import torch

from principals import metrics
from principals.attacks import AttackConfig, attack
from principals.bench.detectors import SIZE, paper_task
from principals.methods import Request, TrainingData
from principals.methods.autoencoder import AutoEncoding

STEPS = 1000


def measure(data, **options):
    """Clean AUROC, and under PGD from the clean image and from a random start."""
    task = paper_task(data, torch.device("cpu"))
    request = Request("ae", "whole", task.train.shape[1], SIZE, SIZE)
    spec = AutoEncoding.plan(request, preset="paper", steps=STEPS, **options)
    scorer = spec.fit(TrainingData(task.train, task.eps))
    batches = [*zip(task.test.split(128), task.anomalous.split(128), strict=True)]
    scores = [torch.cat([scorer(x) for x, _ in batches])]
    torch.manual_seed(0)
    for random_start in (False, True):
        config = replace(AttackConfig.paper(task.eps), random_start=random_start)
        scores.append(torch.cat([attack("pgd", scorer, *b, config).scores for b in batches]))
    return [metrics.auroc(task.anomalous, found) for found in scores]


def table():
    lines = [
        f"AUROC after {STEPS:,} steps of the paper preset.",
        "",
        "| Data | Defence | The decoder ends on | Clean | PGD | PGD from a random start |",
        "| --- | --- | --- | --: | --: | --: |",
    ]
    for found in records.read("reading").values():
        output = "Batch norm and ReLU" if found["literal_output"] else "A sigmoid (ours)"
        figures = " | ".join(f"{auroc:.3f}" for auroc in found["aurocs"])
        lines.append(f"| {found['data']} | {found['defence']} | {output} | {figures} |")
    return "\n".join(lines)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data")
    parser.add_argument("defence")
    parser.add_argument("--literal-output", action="store_true")
    settings = vars(parser.parse_args())
    key = " ".join(map(str, settings.values()))
    records.put("reading", key, settings | {"aurocs": measure(**settings)})
    print(text := table())
    pages.put_table("paper-results", "Other readings", text)
    pages.write()
