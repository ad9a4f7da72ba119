"""Fits envelopes around clusters of good patches, and then trains them to leave specks outside."""

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from principals.data.splits import evenly
from principals.methods.certified.detail import ENVELOPES, FILTERS
from principals.methods.synthesis.drawing import (
    log_uniform,
    normal,
    placed,
    sharpen,
    some_of,
    uniform,
)
from principals.methods.synthesis.specks import add_specks
from principals.methods.synthesis.variation import jostled, varied
from principals.methods.training_data import TrainingData
from principals.nn import Frontend
from principals.nn.envelopes import PATCH, STRIDE, Envelopes, excess, padded
from principals.nn.training import run_training, training_steps, trapezoid
from principals.support.runtime import mixed_precision

BATCH = 384  # good patches, and as many with a speck
HARD = 64  # of the good ones come from the highest-scoring
HARD_SHARE = 0.008  # of the patches that a round looks at
ROUND = 100  # steps between draws of fresh patches
LOOKED_AT = 2000  # patches for each step of a round
BUSY = 0.7  # the share of patches that are drawn from where the edges are
SPREAD = 2.5  # an envelope starts this many standard deviations either side of its cluster
SHARPNESS, MAX_NORM = 10.0, 60.0  # a filter's L1 norm, times the deviation of pixels; and at most
SLOPE = 0.4  # logits for each unit of excess, in training
MARGIN = 5 / 255  # beyond eps, by which training wants each patch on its own side
CONTRAST = 0.17  # beyond eps, of a speck. Fainter defects are for the network
# Logits for each unit of excess, and the most that eps may be worth. With more, the spread of good
# pictures raises the threshold, and costs the network's own flags.
GAIN, MAX_REACH = 0.1, 0.06
LEARNING_RATE = 0.12
_FILTER_PACE = 0.3  # filters learn at this share of the rate


def learn_envelopes(data: TrainingData, steps: int) -> tuple[Envelopes, float]:
    """Envelopes that score a usual good picture zero, and a bound that few good ones exceed."""
    patches = _Patches(data, min(steps, ROUND))
    student = _Student(patches.good)
    margin = SLOPE * student.norm * (data.eps + MARGIN)

    def loss(step: int) -> Tensor:
        if step and step % ROUND == 0:
            patches.renew(student)
        with mixed_precision(data.images.device):
            good, bad = (SLOPE * student(patches.batch()) + student.offset).split(BATCH)
        return F.softplus(margin + good).mean() + F.softplus(margin - bad).mean()

    run_training(training_steps(student, loss, trapezoid(steps), LEARNING_RATE), steps)
    with torch.no_grad():
        envelopes = Envelopes(patches.grey.size, FILTERS, ENVELOPES).to(data.images.device)
        envelopes.filters, envelopes.limits = student.filters(), student.limits()
        envelopes.grey = student.grey
        envelopes.gain.fill_(min(GAIN, MAX_REACH / (student.norm * data.eps + 1e-9)))
        some = data.images[evenly(len(data.images), 64)].split(4)
        worst = torch.cat([envelopes(patches.seen(x.float())).amax((1, 2, 3)) for x in some])
        envelopes.position_bias -= worst.median()
        return envelopes, float(worst.quantile(0.95) - worst.median() + envelopes.reach(data.eps))


class _Student(nn.Module):
    """Envelopes in the form that trains well. Every filter keeps one norm, and its first extent."""

    def __init__(self, good: Tensor) -> None:
        super().__init__()
        self.grey, self.norm = good.mean(), min(MAX_NORM, SHARPNESS / (float(good.std()) + 1e-9))
        first = _first_filters(good.new_zeros(FILTERS, 1, PATCH, PATCH))
        first = first / first.abs().amax((2, 3), keepdim=True)
        self.extent, self.weight = first.abs() > 0.03, nn.Parameter(first / _FILTER_PACE)
        responses = (good - self.grey).flatten(1) @ self.filters().detach().flatten(1).T
        centres, deviations = _clusters(responses)
        self.centres = nn.Parameter(centres)
        self.widths = nn.Parameter(SPREAD * deviations.repeat(1, 2))
        self.offset = nn.Parameter(-SLOPE * self(good).detach().quantile(1 - HARD_SHARE))

    def filters(self) -> Tensor:
        weight = self.weight * self.extent
        return weight * (self.norm / weight.abs().sum((2, 3), keepdim=True))

    def limits(self) -> Tensor:
        return torch.cat([self.centres, -self.centres], 1) + self.widths

    def forward(self, x: Tensor) -> Tensor:
        """The score of every patch of `x`, in one row."""
        return excess(x - self.grey, self.filters(), self.limits(), sound=False).flatten()


def _first_filters(blank: Tensor) -> Tensor:
    """Local means, spots or ridges against their surroundings, and steps; of many sizes."""
    along, aside = (
        PATCH * (axis / 2 + normal(blank).clamp(-2, 2) / 6) for axis in placed(blank, 0)
    )
    width = log_uniform(blank, 0.6, PATCH / 5)
    length = width * torch.where(uniform(blank) < 0.5, uniform(blank, 1.5, 4), 1)

    def bump(length: Tensor, width: Tensor) -> Tensor:
        found = (-((along / length) ** 2 + (aside / width) ** 2) / 2).exp() + 1e-12
        return found / found.sum((2, 3), keepdim=True)

    mean, kind = bump(length, width), uniform(blank)
    spot = mean - bump(length.maximum(2.5 * width), 2.5 * width)
    return torch.where(kind < 0.35, mean, torch.where(kind < 0.8, spot, mean * aside))


def _clusters(rows: Tensor) -> tuple[Tensor, Tensor]:
    """The centres and deviations of k-means, which starts from rows that lie far apart."""
    centres = rows[: ENVELOPES // 8]
    while len(centres) < ENVELOPES:
        far = torch.multinomial(torch.cdist(rows, centres).amin(1) ** 2 + 1e-9, ENVELOPES // 8)
        centres = torch.cat([centres, rows[far]])
    for _ in range(4):
        members = F.one_hot(torch.cdist(rows, centres).argmin(1), ENVELOPES).to(rows)
        sizes = members.sum(0)[:, None]
        centres = (members.T @ rows + 0.01 * centres) / (sizes + 0.01)
    squares = (rows - members @ centres) ** 2
    return centres, ((members.T @ squares + 3 * squares.mean(0)) / (sizes + 3)).sqrt()


class _Patches:
    """Good patches, the hardest of them, and patches with specks: enough for a round of steps."""

    def __init__(self, data: TrainingData, steps: int) -> None:
        self.data, self.steps = data, steps
        self.grey = Frontend(1, (data.images.shape[2], data.images.shape[3]))
        self.grey.ignore(data.keep)
        self._draw()
        self.hard = self.good[:BATCH]

    def seen(self, x: Tensor) -> Tensor:
        """Good pictures as the envelopes may meet them."""
        return self.grey(varied(x, self.data.tolerance))

    def batch(self) -> Tensor:
        shares = (self.hard, HARD), (self.good, BATCH - HARD), (self.bad, BATCH)
        return torch.cat([some_of(patches, count) for patches, count in shares])

    @torch.no_grad()
    def renew(self, student: _Student) -> None:
        """Draw afresh, but keep the hard patches that are still the hardest."""
        pictures = self._draw()
        with mixed_precision(pictures.device):
            scores = torch.cat([*map(student, pictures.split(4))])
            new = _cut(pictures, scores.topk(int(HARD_SHARE * len(scores)) + 1).indices)
            kept = student(self.hard).topk(min(len(self.hard), 2 * len(new))).indices
        self.hard = torch.cat([new, self.hard[kept]])

    def _draw(self) -> Tensor:
        images = self.data.images
        count = LOOKED_AT * self.steps * STRIDE**2 // images[0, 0].numel()
        x = self.grey.convert(some_of(images, min(max(count, 8), 256)).float())
        x = self.seen(torch.where(uniform(x) < 0.5, x, sharpen(jostled(x), 0.5)))
        for axis in (2, 3):  # seen this closely, a part and its mirror image are alike
            x = torch.where(uniform(x) < 0.5, x, x.flip(axis))
        down, across = (x.diff(dim=axis, prepend=x.narrow(axis, 0, 1)).abs() for axis in (2, 3))
        busy = F.avg_pool2d(down + across, 2 * STRIDE, STRIDE, STRIDE // 2).flatten() + 1e-9
        odds, x = BUSY * busy / busy.mean() + 1 - BUSY, padded(x)
        self.good = _cut(x, torch.multinomial(odds, BATCH * max(self.steps // 3, 4), True))
        contrast = CONTRAST + self.data.eps
        self.bad = torch.cat(
            [add_specks(p, STRIDE / 2, contrast) for p in self.good.split(2 * BATCH)]
        )
        return x


def _cut(pictures: Tensor, numbers: Tensor) -> Tensor:
    """Patches of padded pictures, numbered as their scores are."""
    patches = pictures[:, 0].unfold(1, PATCH, STRIDE).unfold(2, PATCH, STRIDE)
    rows, columns = patches.shape[1:3]
    return patches[numbers // (rows * columns), numbers // columns % rows, numbers % columns, None]
