"""Times the library and each baseline side by side, and writes the tables in the docs.

    python benchmarks/speed.py [GROUP...] [--device cuda] [--out FILE]

Contestants take turns, after a warm-up; a figure is the median, with the fastest and slowest run.
The `parts` and `files` groups need mvtec:bottle and ped2 in $PRINCIPALS_DATA; `pca` needs cifar10.
inspection.py has the race with anomalib.
"""

import argparse
import copy
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from statistics import median

import numpy as np
import pages
import torch
import torch.nn.functional as F
from literal import Literal, training_step
from PIL import Image

import principals
from principals.attacks import AttackConfig, attack
from principals.data import named
from principals.data.classes import read_classes
from principals.methods import Request, TrainingData
from principals.methods.autoencoder import AutoEncoding
from principals.methods.autoencoder import method as reconstruction
from principals.support.runtime import pick_device

EPS = 8 / 255
PAPER_STEPS = 50 * 47  # 50 epochs of 6,000 images
FAST_MFLOP = 140  # for each image, in the full-width model's fast path
PEAK_SHAPES = (32, 256, 18, 18), (256, 256, 3, 3)  # a convolution that shows the machine's limit


def paper(defence, channels=1, **options):
    request = Request("ae", "whole", channels, (32, 32))
    return AutoEncoding.plan(request, defence=defence, preset="paper", **options)


class Race:
    def __init__(self, device):
        self.device, self.rows = device, []
        self.gpu = device.type == "cuda"

    def time(self, *contestants, runs=7, warm=1):
        """The seconds of each run, for each contestant."""
        seconds = [[] for _ in contestants]
        for _ in range(warm + runs):
            for contestant, own in zip(contestants, seconds, strict=True):
                start = time.perf_counter()
                contestant()
                if self.gpu:
                    torch.cuda.synchronize()
                own.append(time.perf_counter() - start)
        return [own[warm:] for own in seconds]

    def add(self, work, ours, baseline, theirs, note=""):
        def shown(seconds):
            scale, unit = (1, "s") if median(seconds) >= 1 else (1000, "ms")
            low, middle, high = (scale * pick(seconds) for pick in (min, median, max))
            return f"{middle:.4g} {unit}" + (f" ({low:.4g}-{high:.4g})" if len(seconds) > 1 else "")

        ratio = f"{median(theirs) / median(ours):.2f}"
        self.rows.append(
            f"| {work} | {shown(ours)} | {baseline} | {shown(theirs)} | {ratio} | {note} |"
        )
        print(self.rows[-1], file=sys.stderr)

    def full_width(self, defence, x):
        spec = paper(defence, x.shape[1], steps=1, adversarial=False)
        return spec.fit(TrainingData(x, EPS))

    def noise(self, count, channels=3):
        return torch.rand(count, channels, 32, 32, device=self.device)


@torch.no_grad()
def scoring(race):
    x = race.noise(8192 if race.gpu else 128)
    fast, plain = (race.full_width(defence, x[:128]) for defence in ("principals", "none"))
    literal = Literal.like(fast)
    maps, kernel = (torch.rand(shape, device=race.device) for shape in PEAK_SHAPES)
    maps = maps.contiguous(memory_format=torch.channels_last)
    ours, theirs, undefended, peak = race.time(
        lambda: fast(x),
        lambda: literal(x),
        lambda: plain(x),
        lambda: F.conv2d(maps, kernel),
        runs=5 if race.gpu else 15,
    )
    rate, limit = len(x) / median(ours), 2 * 32 * 16 * 16 * kernel.numel() / median(peak)
    note = f"{rate:,.0f} images/s; scores within {(fast(x) - literal(x)).abs().max():.0e}"
    if not race.gpu:
        note += f"; {rate * FAST_MFLOP * 1e6 / limit:.0%} of {limit / 1e9:.0f} GFLOP/s"
    race.add(f"Score {len(x)} images, full width", ours, "literal", theirs, note)
    race.add("The same", ours, "our undefended", undefended)
    x = race.noise(16384 if race.gpu else 2048)
    model = principals.fit(
        x[:200], method="principals", preset="paper", steps=1, device=race.device
    )
    literal, sizes = Literal.like(model.scorer), [8192] if race.gpu else [128, 32]
    ours, *theirs = race.time(
        lambda: model.score(x),
        *(lambda size=size: [*map(literal, x.split(size))] for size in sizes),
        runs=3 if race.gpu else 7,
    )
    for size, own in zip(sizes, theirs, strict=True):  # small batches stay in the cache
        race.add(f"`model.score` on {len(x):,} images", ours, f"literal, {size} at a time", own)


def training(race):
    x, spec = race.noise(128, 1), paper("principals", steps=1000)
    literal = Literal(1).to(race.device)
    optimiser = torch.optim.Adam(literal.parameters(), 5e-5, weight_decay=1e-4)
    steps = spec.training_steps(spec.build().to(race.device), TrainingData(x, EPS))
    effort = {"runs": 30, "warm": 6} if race.gpu else {"runs": 3}
    ours, theirs = race.time(
        steps.__next__, lambda: training_step(literal, optimiser, x, EPS), **effort
    )
    race.add("One adversarial training step, full width", ours, "literal", theirs)
    whole = [PAPER_STEPS * seconds for seconds in theirs]
    if race.gpu:
        data = TrainingData(race.noise(6000, 1), EPS)
        (fits,) = race.time(lambda: paper("principals").fit(data), runs=1, warm=0)
        race.add("The paper's 50 epochs, one class", fits, "literal, extrapolated", whole)
        return
    precision, reconstruction.mixed_precision = (
        reconstruction.mixed_precision,
        lambda _: torch.enable_grad(),
    )
    (ours,) = race.time(steps.__next__, runs=3)
    reconstruction.mixed_precision = precision
    race.add("The same, without bfloat16", ours, "literal", theirs)
    models = []
    (fits,) = race.time(
        lambda: models.append(principals.fit("mnist:2", method="principals")), runs=1, warm=0
    )
    auroc = principals.audit(models[0], "mnist:2", attacks=["pgd"], steps=5).auroc
    note = f"AUROC {auroc.clean:.3f} clean, {auroc.attacked:.3f} under PGD-5 on stored pixels"
    note += "; paper, at 32x32: 0.469"
    race.add("Fit mnist:2, quick preset", fits, "literal 50 epochs, extrapolated", whole, note)


def attacking(race):
    from rivals import foolbox_pgd

    x = race.noise(64)
    fast, labels = race.full_width("principals", x), torch.arange(64, device=race.device) % 2 == 0
    literal, found = Literal.like(fast), {}
    ours, theirs = race.time(
        lambda: found.update(ours=attack("pgd", fast, x, labels, AttackConfig(EPS, 10)).images),
        lambda: found.update(theirs=foolbox_pgd(literal, x, labels, EPS, 10)),
        runs=3,
    )
    harm = [
        ((1 - 2.0 * labels) * (fast(found[who]) - fast(x))).mean() for who in ("ours", "theirs")
    ]
    race.add(
        "PGD-10 on 64 images",
        ours,
        "foolbox on literal",
        theirs,
        f"{harm[0] / harm[1]:.2f}x its harm",
    )


def parts(race):
    (folder,) = named.parse("mvtec:bottle").folders
    model = principals.fit(folder, method="certified", steps=300, device=race.device)
    images = np.stack([Image.open(path) for path in sorted(folder.glob("test/*/*.png"))])
    bounded, alone = race.time(
        lambda: list(model.verdicts(images)), lambda: model.score(images), runs=15
    )
    work = f"Score {len(images)} bottles with bounds, certified"
    race.add(
        work, bounded, "our score alone", alone, f"{len(images) / median(bounded):.0f} images/s"
    )
    bad = images[model.predict(images)]
    lenient = copy.copy(model)
    lenient.threshold = 1e6
    explained, bare = race.time(
        lambda: list(model.verdicts(bad)), lambda: list(lenient.verdicts(bad)), runs=15
    )
    race.add(f"Verdicts and regions, {len(bad)} defects", explained, "the same unflagged", bare)


def files(race):
    import av

    def run(*arguments):
        return lambda: subprocess.run(
            [sys.executable, *map(str, arguments)], capture_output=True, check=True
        )

    def bare(model, x, count):
        """Resize once, and get scores, heat and bounds, on floats that are already in memory."""
        with torch.no_grad():
            for _ in range(count // len(x)):
                small = model.scorer.frontend.convert(x).repeat(1, len(model.input_spec.lags), 1, 1)
                model.scorer.assess(small, model.eps)

    (folder,) = named.parse("mvtec:bottle").folders
    # Speed does not depend on the weights.
    model = principals.fit(folder, method="certified", steps=20, device=race.device)
    sources = [Image.open(path) for path in sorted(folder.glob("train/good/*"))[:200]]
    with tempfile.TemporaryDirectory() as scratch:
        for suffix in ("jpg", "png"):
            paths = [Path(scratch, f"{at}.{suffix}") for at in range(1000)]
            for path, image in zip(paths, sources * 5, strict=True):
                image.save(path, compress_level=1)
            x = torch.rand(10, 3, 256, 256, device=race.device)
            ours, theirs, tenth = race.time(
                lambda paths=paths: list(model.verdicts(paths)),
                lambda paths=paths, x=x: (
                    [Image.open(p).load() for p in paths],
                    bare(model, x, 1000),
                ),
                lambda paths=paths: list(model.verdicts(paths[:100])),
                runs=3,
            )
            race.add(f"Score 1,000 {suffix} files", ours, "decoding plus the bare model", theirs)
        race.add("Score 100 png files", tenth, "1,000 of them", ours)
        model.save(saved := Path(scratch, "model.safetensors"))
        principals.fit(folder, steps=20).save(paired := Path(scratch, "paired.safetensors"))
        helped, one, of_pair, imported = race.time(
            run("-m", "principals", "--help"),
            run("-m", "principals", "score", saved, paths[0]),
            run("-m", "principals", "score", paired, paths[0]),
            run("-c", "import torch"),
        )
        race.add("`--help`", helped, "`import torch`", imported)
        race.add("`score` on one file, certified", one, "`import torch`", imported)
        race.add("`score` on one file, paired", of_pair, "`import torch`", imported)
    small, large = (
        np.stack([image.resize((side, side)) for image in sources[:40]]) for side in (512, 1619)
    )
    few, many = race.time(lambda: model.score(small), lambda: model.score(large), runs=3)
    race.add("Score 40 images of 512x512", few, "ten times the pixels", many)
    model, clips = (
        principals.fit("ped2", steps=20, device=race.device),
        named.parse("ped2").test()[:4],
    )
    x, count = torch.rand(8, 3, 240, 360, device=race.device), sum(c.total() for c in clips)

    def decode():
        for clip in clips:
            with av.open(clip.name) as video:
                for frame in video.decode(video=0):
                    frame.to_ndarray(format="rgb24")

    ours, theirs = race.time(
        lambda: list(model.verdicts(clips)), lambda: (decode(), bare(model, x, count)), runs=3
    )
    note = f"{count / median(ours):.0f} frames/s"
    race.add(
        f"Score {count} Ped2 frames with bounds", ours, "decoding plus the bare model", theirs, note
    )


def pca(race):
    from sklearn.decomposition import PCA

    images, found = read_classes("cifar10", "train")[0], {}
    rival = PCA(800, svd_solver="randomized", random_state=0)
    ours, theirs = race.time(
        lambda: found.update(basis=principals.leaking.fit_basis(images, 800, device=race.device)),
        lambda: rival.fit(images.reshape(len(images), -1) / np.float32(255)),
        runs=3,
        warm=0,
    )
    shares = found["basis"].captured, rival.explained_variance_ratio_.sum()
    note = "{:.2%} of the variance, against {:.2%}".format(*shares)
    race.add(
        f"800 components of {len(images):,} CIFAR-10 images",
        ours,
        "scikit-learn, randomised",
        theirs,
        note,
    )


GROUPS = {
    "scoring": (scoring, "Scoring with PrincipaLS"),
    "training": (training, "Training PrincipaLS"),
    "attacking": (attacking, "Attacking"),
    "parts": (parts, "Bounds and regions"),
    "files": (files, "Files and start-up"),
    "pca": (pca, "Principal components of a data set"),
}
HEAD = [
    "| Work | Ours | Baseline | Its time | Its time / ours | Notes |",
    "| --- | --: | --- | --: | --: | --- |",
]

if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("groups", nargs="*", default=[*GROUPS])
    parser.add_argument("--device", default="cpu")
    parser.add_argument("--out", type=Path)
    arguments = parser.parse_args()
    device, threads, texts = pick_device(arguments.device), torch.get_num_threads(), []
    gpu = torch.cuda.get_device_name() if device.type == "cuda" else None
    for name in arguments.groups:
        group, title = GROUPS[name]
        group(race := Race(device))
        where = f"{gpu or f'Processor threads: {threads}'}. PyTorch {torch.__version__}."
        texts.append("\n".join([*HEAD, *race.rows, "", where]))
        if arguments.out:
            arguments.out.write_text("\n\n".join(texts) + "\n")
        else:
            pages.put_table("speed", f"{title} on a GPU" if gpu else title, texts[-1])
            pages.write()
