"""The eight inspection sets, beside anomalib's PatchCore and PaDiM: docs/inspection-results.md.

    python benchmarks/inspection.py paired patchcore padim --anomalib rivals/bin/python
    python benchmarks/inspection.py paired --seed 1 --sets screw,pcb

Each contestant runs on one thread, on the same files, from their paths to verdicts. Finished runs
are skipped. The sets are `mvtec/bottle` and `parts/*` in $PRINCIPALS_DATA.
"""

import argparse
import os
import subprocess
import time
from dataclasses import replace
from pathlib import Path

import inspection_tables
import numpy as np
import records
import torch
from PIL import Image, ImageFilter

import principals
from principals import metrics
from principals.data.masks import read_mask
from principals.data.splits import evenly
from principals.nn.frontend import resize

HERE = Path(__file__).resolve().parent
RUNS = HERE.parent / "runs/inspection"
PARTS = ("cookies", "dice", "fabric", "kolektor", "metal-nut", "pcb", "screw")
SETS = {"bottle": "mvtec/bottle"} | {name: f"parts/{name}" for name in PARTS}
RIVALS = ("patchcore", "padim")
OURS = {
    "paired": {},
    "pretrained": {"method": "pretrained"},
    "fast": {"method": "pretrained", "backbone": "microsoft/resnet-18", "size": 256},
    "certified": {"method": "certified", "kind": "local"},
    "five": {},  # the first five good pictures
    "known": {"method": "certified", "kind": "local"},  # with ten defects from the test set
    "dirty": {"method": "pretrained"},  # a tenth of the good folder is defects from the test set
}
FEW, KNOWN, VARIED = 5, 10, 12


class Folder:
    """A set in MVTec-AD's layout."""

    def __init__(self, name):
        self.name, self.root = name, Path(os.environ["PRINCIPALS_DATA"], SETS[name])
        self.train = sorted(self.root.glob("train/good/*"))
        self.test = sorted(self.root.glob("test/*/*"))
        self.bad = [path for path in self.test if path.parent.name != "good"]
        self.anomalous = np.isin(self.test, self.bad)

    def some_defects(self, count):
        return [self.bad[at] for at in evenly(len(self.bad), count)]

    def mask(self, path):
        file = self.root / "ground_truth" / path.parent.name / f"{path.stem}_mask.png"
        return read_mask(file).numpy() if file.exists() else None

    def pixel_figures(self, heats):
        """On the good pictures and the defects that have a mask, each at its own size."""
        pixels = metrics.PixelMetrics()
        for path, is_bad, heat in zip(self.test, self.anomalous, heats, strict=True):
            if (mask := self.mask(path)) is not None or not is_bad:
                heat = torch.tensor(heat).float()[None, None]
                pixels.add(resize(heat, Image.open(path).size[::-1])[0, 0], mask)
        return {"pixel_auroc": pixels.auroc(), "aupro": pixels.aupro()}

    @property
    def has_masks(self):
        return (self.root / "ground_truth").is_dir()


def rival(name, folder, python):
    if not (saved := RUNS / f"{name}-{folder.name}.npz").exists():
        # It takes and frees large blocks, and is faster if glibc keeps them.
        tuned = {"OMP_NUM_THREADS": "1", "MALLOC_MMAP_MAX_": "0"}
        tuned["MALLOC_TRIM_THRESHOLD_"] = "4000000000"
        command = [python, HERE / "anomalib_rival.py", name, folder.root, saved]
        subprocess.run(command, env=os.environ | tuned, check=True)
    found = np.load(saved)
    record = {"auroc": metrics.auroc(folder.anomalous, found["scores"])}
    record["fit_seconds"] = float(found["fit_seconds"])
    record["per_second"] = len(folder.test) / float(found["score_seconds"])
    if len(found["few_scores"]):
        record["five_auroc"] = metrics.auroc(folder.anomalous, found["few_scores"])
    return record | (folder.pixel_figures(found["heat"]) if folder.has_masks else {})


def ours(name, folder, seed):
    train, settings, spent = folder.train[: FEW if name == "five" else None], dict(OURS[name]), []
    if name == "known":
        spent = settings["outliers"] = folder.some_defects(KNOWN)
    if name == "dirty":
        spent = folder.some_defects(min(len(train) // 9, len(folder.bad) // 2))
        train = train + spent
    start = time.perf_counter()
    model = principals.fit(train, seed=seed, device="cpu", **settings)
    fitted = time.perf_counter()
    verdicts = list(model.verdicts(folder.test))
    seconds = time.perf_counter() - fitted
    model.save(RUNS / f"{name}-{folder.name}-{seed}.safetensors")
    if unjudged := [v.path for v in verdicts if isinstance(v, principals.Failure)]:
        # A picture with no verdict still has a score, and is counted as not flagged.
        model.scorer.input_spec = replace(model.input_spec, appearance=None)
        verdicts = list(model.verdicts(folder.test))
    calibration = model.calibration
    record = figures(verdicts, folder, spent) | {"no_verdict": len(unjudged)}
    record |= {"fit_seconds": fitted - start, "per_second": len(verdicts) / seconds}
    record |= {"rate": calibration.rate, "rate_95": calibration.rate_95}
    record["suspects"] = len(model.suspects)
    # The same model on the test pictures that `known` and `dirty` are left with.
    if name == "certified":
        record["as_known"] = figures(verdicts, folder, folder.some_defects(KNOWN))
    if name == "pretrained":
        count = min(len(train) // 9, len(folder.bad) // 2)
        record["as_dirty"] = figures(verdicts, folder, folder.some_defects(count))
    if name == "paired" and seed == 0:
        record["varied"] = variation(model, folder)
        record |= places(model, folder) if folder.has_masks else {}
    return record


def figures(verdicts, folder, spent):
    """Without the `spent` pictures."""
    kept = ~np.isin(folder.test, spent)
    verdicts, bad = np.array(verdicts)[kept], folder.anomalous[kept]
    flagged = np.array([verdict.anomalous for verdict in verdicts])
    found = {"auroc": metrics.auroc(bad, [verdict.score for verdict in verdicts])}
    found |= {"detected": flagged[bad].mean(), "good": int((~bad).sum())}
    found["false_alarms"] = int(flagged[~bad].sum())
    if verdicts[0].lower is not None:
        worst = [v.lower if is_bad else v.upper for v, is_bad in zip(verdicts, bad, strict=True)]
        found["certified_auroc"] = metrics.auroc(bad, worst)
        found["provable"] = np.mean([v.anomalous and v.certified for v in verdicts[bad]])
    return found


def places(model, folder):
    """Pixel figures, and how well the regions of flagged defects match their masks."""
    verdicts, hits, overlaps = list(model.verdicts(folder.test, heat=True)), [], []
    for path, verdict in zip(folder.test, verdicts, strict=True):
        if (mask := folder.mask(path)) is not None and getattr(verdict, "anomalous", False):
            found = np.zeros_like(mask) if verdict.mask is None else verdict.mask
            left, top, right, bottom = verdict.regions[0].box if verdict.regions else (0, 0, 0, 0)
            hits.append((mask & found)[top:bottom, left:right].any())
            overlaps.append((mask & found).sum() / (mask | found).sum())
    heats = (
        verdict.heat if isinstance(verdict, principals.Verdict) else model.heatmap(path)[0]
        for path, verdict in zip(folder.test, verdicts, strict=True)
    )
    return folder.pixel_figures(heats) | {"hits": np.mean(hits), "iou": np.median(overlaps)}


def variation(model, folder):
    """The share of good test pictures that is flagged after each change."""
    good = [path for path in folder.test if path not in folder.bad]
    pictures = [Image.open(good[at]).convert("RGB") for at in evenly(len(good), VARIED)]
    other = Folder("screw" if folder.name == "bottle" else "bottle").train[0]

    def shifted(x):
        down, across = (round(0.03 * side) for side in x.shape[:2])
        return np.pad(x, ((down, 0), (across, 0), (0, 0)), "edge")[:-down, :-across]

    changes = {
        "none": lambda x: x,
        "shifted": shifted,
        "dimmer": lambda x: 0.9 * x,
        "brighter": lambda x: 1.1 * x,
    }
    faults = {
        "black": lambda x: 0 * x,
        "blurred": lambda x: np.array(
            Image.fromarray(x).filter(ImageFilter.GaussianBlur(max(x.shape) / 64))
        ),
        "inverted": lambda x: 255 - x,
        "half lit": lambda x: x * np.where(np.arange(x.shape[1]) < x.shape[1] / 2, 0.5, 1)[:, None],
        "foreign": lambda x: np.array(Image.open(other).convert("RGB").resize(x.shape[1::-1])),
    }
    found = {}
    for name, change in (changes | faults).items():
        changed = [change(np.array(picture)) for picture in pictures[:: 4 if name in faults else 1]]
        scores = model.score([x.round().clip(0, 255).astype(np.uint8) for x in changed])
        found[name] = (scores > model.threshold).mean()
    return found


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("contestants", nargs="*", help=", ".join([*OURS, *RIVALS]))
    parser.add_argument("--anomalib", help="the Python of an environment that has anomalib")
    parser.add_argument("--sets", default=",".join(SETS))
    parser.add_argument("--seed", type=int, default=0)
    arguments = parser.parse_args()
    torch.set_num_threads(1)
    RUNS.mkdir(parents=True, exist_ok=True)
    for folder in map(Folder, arguments.sets.split(",")):
        for name in arguments.contestants:
            if (key := f"{name}/{folder.name}/{arguments.seed}") not in records.read("inspection"):
                record = (
                    rival(name, folder, arguments.anomalib)
                    if name in RIVALS
                    else ours(name, folder, arguments.seed)
                )
                records.put("inspection", key, record)
                print(key, record, flush=True)
    inspection_tables.write(list(SETS))
