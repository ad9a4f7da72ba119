"""Pictures for gradient leaking."""

from collections.abc import Sequence

from matplotlib.figure import Figure
from torch import Tensor

from principals.leaking import Basis, Leak
from principals.report import figures
from principals.support.pictures import to_image


def curves(leak: Leak) -> Figure:
    """Alpha and beta against d."""
    figure, (left, right) = figures.panels(1, 2, 4.6, 3.4)
    figures.draw_lines(left, leak.alpha_series(), "components d", "alpha")
    figures.draw_lines(right, leak.beta_series(), "component d", "beta")
    right.set(xscale="log", yscale="log")
    return figure


def eigenvectors(basis: Basis) -> Figure:
    """The supplement's Figure 7: the first hundred components."""
    vectors = basis.vectors[:100].unflatten(1, basis.mean.shape)
    images = [to_image(0.5 + vector / (2 * vector.abs().max())) for vector in vectors]
    starts = range(0, len(images), 10)
    return figures.contact_sheet({f"from {at + 1}": images[at : at + 10] for at in starts})


def reconstructions(basis: Basis, x: Tensor, dims: Sequence[int] = ()) -> Figure:
    """The supplement's Figure 8: images, and their projections onto fewer components."""
    most = len(basis.vectors)
    dims = dims or sorted({max(1, most // 16), max(1, most // 4), most})
    rows = {"original": x} | {f"d = {dim}": basis.project(x, dim) for dim in dims}
    return figures.contact_sheet({name: [*map(to_image, row)] for name, row in rows.items()})
