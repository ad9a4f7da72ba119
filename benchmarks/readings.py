"""Tries other readings of the paper on the undefended auto-encoder: docs/paper-results.md.

    python benchmarks/readings.py mnist:4

Each model follows the paper's recipe until just after its learning rate first drops.
"""

import argparse
from dataclasses import replace

import pages
import torch

from principals import metrics
from principals.attacks import AttackConfig, attack
from principals.bench.detectors import SIZE, paper_task
from principals.methods import Request, TrainingData
from principals.methods.autoencoder import AutoEncoding

STEPS = 1000
OUTPUTS = {"Sigmoid (ours)": False, "Batch norm and ReLU": True}


def row(task, literal_output):
    """Clean AUROC, and under PGD from the clean image and from a random start."""
    request = Request("ae", "whole", task.train.shape[1], SIZE, SIZE)
    spec = AutoEncoding.plan(request, preset="paper", steps=STEPS, literal_output=literal_output)
    scorer = spec.fit(TrainingData(task.train, task.eps))
    batches = [*zip(task.test.split(128), task.anomalous.split(128), strict=True)]
    scores = [torch.cat([scorer(x) for x, _ in batches])]
    torch.manual_seed(0)
    for random_start in (False, True):
        config = replace(AttackConfig.paper(task.eps), random_start=random_start)
        scores.append(torch.cat([attack("pgd", scorer, *b, config).scores for b in batches]))
    return " | ".join(f"{metrics.auroc(task.anomalous, found):.3f}" for found in scores)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data")
    data = parser.parse_args().data
    task = paper_task(data, torch.device("cpu"))
    lines = [
        f"AUROC of the undefended model on {data}, after {STEPS:,} steps of the paper preset.",
        "",
        "| The decoder ends on | Clean | PGD | PGD from a random start |",
        "| --- | --: | --: | --: |",
        *(f"| {name} | {row(task, literal)} |" for name, literal in OUTPUTS.items()),
    ]
    print(*lines, sep="\n")
    pages.put_table("paper-results", "Other readings", "\n".join(lines))
    pages.write()
