"""Draws a small inspection set of washers, for the walk-through: python examples/washers.py FOLDER

It writes FOLDER/good for fitting, and FOLDER/new with good, chipped, scratched and stained ones.
"""

import sys
from pathlib import Path

import numpy as np
from PIL import Image
from scipy.ndimage import gaussian_filter

SIDE = 256
DOWN, ACROSS = np.mgrid[:SIDE, :SIDE]
STEEL, BELT, RUST = np.array([[0.68, 0.70, 0.74], [0.10, 0.16, 0.14], [0.50, 0.28, 0.12]])


def washer(rng, defect=None):
    """Turned steel on a belt, a little off centre and under drifting light."""
    places = ACROSS + 1j * DOWN - SIDE / 2 * (1 + 1j) - complex(*rng.normal(0, 2, 2))
    radius, heading = abs(places), np.exp(2j * np.pi * rng.random())
    metal = np.minimum(100 - radius, radius - 38).clip(0, 1)
    grooves = np.interp(radius, np.arange(SIDE), rng.normal(0, 0.025, SIDE))
    sheen = 0.1 * np.cos(2 * np.angle(places) + rng.normal(0.6, 0.1))
    face = STEEL * (1 + grooves + sheen)[..., None]
    near = places - rng.uniform(55, 82) * heading
    if defect == "chip":
        metal *= (abs(places - 102 * heading) - rng.uniform(7, 13)).clip(0, 1)
    if defect == "scratch":
        line = near * np.exp(2j * np.pi * rng.random())
        face *= 1 - 0.5 * ((1.4 - abs(line.imag)).clip(0, 1) * (abs(line.real) < 20))[..., None]
    if defect == "stain":
        ragged = abs(near) + 25 * gaussian_filter(rng.normal(size=near.shape), 3)
        face += (RUST - face) * ((13 - ragged) / 8).clip(0, 0.7)[..., None]
    picture = BELT + (face - BELT) * metal[..., None] + rng.normal(0, 0.012, (SIDE, SIDE, 1))
    return Image.fromarray((255 * (rng.normal(1, 0.03) * picture).clip(0, 1)).astype(np.uint8))


def main(root, good=150, each=10):
    rng = np.random.default_rng(0)
    folders = [("good", None, good), ("new/good", None, 3 * each)]
    folders += [(f"new/{defect}", defect, each) for defect in ("chip", "scratch", "stain")]
    for name, defect, count in folders:
        (root / name).mkdir(parents=True)
        for at in range(count):
            washer(rng, defect).save(root / name / f"{at}.png")


if __name__ == "__main__":
    main(Path(sys.argv[1]))
