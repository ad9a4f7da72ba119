"""Settings as people type them. Imports nothing heavy, so mistakes are caught at once."""

from principals.errors import PrincipalsError

DEFAULT_EPS = 2 / 255

Size = int | str | tuple[int, int]


def parse_eps(eps: float | str) -> float:
    """Read a budget such as `2/255` or `0.01`, on the scale where pixels run from 0 to 1."""
    try:
        value = eps if isinstance(eps, float) else _ratio(str(eps))
    except ValueError, ZeroDivisionError:
        raise PrincipalsError(f"eps {eps!r} is not a number; write it as 2/255 or 0.008") from None
    if value >= 1:
        raise PrincipalsError(
            f"eps {value:g} would allow any image, as pixels run from 0 to 1; "
            f"did you mean {value:g}/255?"
        )
    if not value >= 0:
        raise PrincipalsError(f"eps must be zero or more, not {value:g}")
    return float(value)


def _ratio(text: str) -> float:
    above, slash, below = text.partition("/")
    return float(above) / float(below) if slash else float(above)


def show_eps(eps: float) -> str:
    """Write a budget in grey levels."""
    return f"{eps * 255:.4g}/255"


def parse_size(size: Size) -> int | tuple[int, int]:
    """Read `N` or `HxW`."""
    parts = size if isinstance(size, tuple) else str(size).lower().split("x")
    if len(parts) > 2 or not all(str(part).isdecimal() and int(part) >= 8 for part in parts):
        raise PrincipalsError(f"size {size!r} must be N or HxW, with sides of 8 pixels or more")
    return int(parts[0]) if len(parts) == 1 else (int(parts[0]), int(parts[1]))


def parse_rate(rate: float) -> float:
    """Check a false-alarm rate."""
    if not 0 < rate < 1:
        raise PrincipalsError(
            f"the false-alarm rate must lie between 0 and 1 (0.01 is 1%), not {rate:g}"
        )
    return rate
