"""Keeps users' file names as text wherever they are shown."""


def plain(text: object) -> str:
    """Escape whatever a terminal would obey rather than show."""
    return "".join(c if c.isprintable() else ascii(c)[1:-1] for c in str(text))


def cell_text(path: str) -> str:
    """Keep a spreadsheet from taking a path for a formula. With `./` it is still the same path."""
    return plain(f"./{path}" if path.lstrip().startswith(("=", "+", "-", "@")) else path)
