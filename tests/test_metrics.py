"""Pixel figures and the table of thresholds, against literal versions of them."""

import pickle

import numpy as np
import pytest
from scipy import ndimage
from sklearn.metrics import roc_auc_score

from principals import PrincipalsError, metrics
from principals.auditing import uncertainty
from principals.evaluating import tradeoff
from principals.metrics import PixelMetrics

ANY = (-1e30, 1e30)


def maps(seed, count=4, side=20):
    """Heat and masks of several sizes. The first picture is good."""
    rng, found = np.random.default_rng(seed), []
    for at in range(count):
        shape = rng.integers(side // 2, side, 2)
        mask = (ndimage.uniform_filter(rng.random(shape), 2) > 0.68) & (at > 0)
        found.append((rng.normal(size=shape) + rng.uniform(0.5, 2) * mask, mask))
    return found


def added(pairs):
    pixels = PixelMetrics()
    for heat, mask in pairs:
        pixels.add(heat, mask if mask.any() else None)
    return pixels


def literal_auroc(pairs):
    heat, masks = (
        np.concatenate([one.ravel() for one in side]) for side in zip(*pairs, strict=True)
    )
    return roc_auc_score(masks, heat)


def literal_aupro(pairs, limit=0.3):
    good, regions = np.concatenate([heat[~mask] for heat, mask in pairs]), []
    for heat, mask in pairs:
        labels, count = ndimage.label(mask, np.ones((3, 3)))
        regions += [heat[labels == number] for number in range(1, count + 1)]
    area = x = y = 0.0
    for level in np.unique(np.concatenate([good, *regions]))[::-1]:
        rate = (good >= level).mean()
        overlap = np.mean([(region >= level).mean() for region in regions])
        if rate >= limit:
            break
        area, x, y = area + (rate - x) * (y + overlap) / 2, rate, overlap
    end = y + (overlap - y) * (limit - x) / (rate - x)
    return (area + (limit - x) * (y + end) / 2) / limit


@pytest.mark.parametrize("seed", range(4))
@pytest.mark.parametrize("digits", [0, 8], ids=["ties", "distinct"])
def test_pixel_figures_equal_the_literal_ones(seed, digits, monkeypatch):
    monkeypatch.setattr(metrics, "_CHUNK", 97)
    pairs = [(heat.round(digits), mask) for heat, mask in maps(seed)]
    pixels = added(pairs)
    assert pixels.auroc() == pytest.approx(literal_auroc(pairs), abs=1e-12)
    for limit in (0.3, 1):
        assert pixels.aupro(limit) == pytest.approx(literal_aupro(pairs, limit), abs=1e-12)


@pytest.mark.parametrize(
    "change",
    [
        lambda x: x,
        lambda x: 1e6 + x,
        lambda x: 1e-20 * x,
        lambda x: np.exp(9 * x),
        lambda x: x - 99,
    ],
)
def test_pixel_figures_hold_for_any_range_and_order_in_fixed_memory(change, monkeypatch):
    pairs = maps(0, 12, 80)
    exact = added(pairs)
    monkeypatch.setattr(metrics, "_BINS", 2048)
    pairs = [(change(heat), mask) for heat, mask in pairs]
    pairs[0][0][0, 0] = -1e30  # one wild value must not cost the others their precision
    pixels, backwards = added(pairs), added(pairs[::-1])
    assert pixels.auroc() == pytest.approx(exact.auroc(), abs=1e-4)
    assert pixels.aupro() == pytest.approx(exact.aupro(), abs=5e-4)
    assert backwards.aupro() == pytest.approx(pixels.aupro(), abs=1e-12)
    assert len(pickle.dumps(pixels)) < 40 * 2048 < len(pickle.dumps(exact)) / 10


def test_a_small_region_counts_as_much_as_a_large_one():
    heat, mask = np.zeros((20, 20), np.uint8), np.zeros((20, 20), np.uint8)
    heat[:9, :11] = mask[:9, :11] = mask[15, 15] = 255
    heat[15, 15] = 0
    pixels = added([(heat, mask)])
    assert (pixels.auroc(), pixels.aupro()) == pytest.approx((0.995, 0.5 + 0.5 * 0.15))


def test_pixel_figures_refuse_bad_maps_and_need_both_labels():
    pixels = PixelMetrics()
    for heat, mask in ((np.ones((2, 3)), np.ones((3, 2))), (np.ones(4), None), ([[np.nan]], None)):
        with pytest.raises(PrincipalsError):
            pixels.add(heat, mask)
    assert pixels.auroc() is None
    pixels.add(np.eye(3))
    assert pixels.auroc() is pixels.aupro() is None


@pytest.mark.parametrize("seed", range(12))
def test_rows_are_true_as_printed_and_no_threshold_beats_one(seed):
    rng = np.random.default_rng(seed)
    counts, scale = rng.integers(3, 400 if seed % 2 else 12, 2), 10.0 ** rng.integers(-6, 6)
    good, bad = (scale * rng.normal(at, size=n).round(seed % 4) for at, n in enumerate(counts))

    def errors(threshold):
        return (bad <= threshold).sum(), (good > threshold).sum()

    useful = {errors(t) for t in (*good, *bad)} | {(0, len(good))}
    best = {a for a in useful if not any(b != a and b[0] <= a[0] and b[1] <= a[1] for b in useful)}
    best = sorted(best - {(0, len(good)), (len(bad), 0)})
    rows = tradeoff.table(good, bad, ANY)
    found = [(row.escapes, row.false_rejects) for row in rows]
    assert found == [errors(float(f"{row.threshold:.15g}")) for row in rows]
    assert set(found) <= set(best)
    assert (found[0], found[-1]) == (best[0], best[-1])
    assert min(len(best), 8) <= len(rows) <= 21


def test_rows_stay_within_the_limits():
    good, bad = np.array([-0.05, -0.02, 0.03, 0.7]), np.array([-0.03, 4.0, 9.0])
    rows = tradeoff.table(good, bad, (-0.1, 0.1))
    assert [(row.escapes, row.false_rejects) for row in rows] == [(0, 3), (1, 1)]
    assert -0.05 < rows[0].threshold < -0.03 < 0.03 < rows[1].threshold < 0.1
    assert tradeoff.table(np.ones(3), np.ones(2), ANY) == []


@pytest.mark.parametrize(("normal", "anomalous"), [(12, 100), (300, 15)])
def test_the_interval_of_average_precision_covers_the_truth(normal, anomalous):
    rng = np.random.default_rng(0)

    def measured(times):
        labels = np.arange(times * (normal + anomalous)) >= times * normal
        return metrics.average_precision(labels, rng.normal(1.5 * labels))

    true, draws = measured(300), [uncertainty.of_share(measured(1), anomalous) for _ in range(100)]
    assert sum(low <= true <= high for low, high in draws) >= 93
