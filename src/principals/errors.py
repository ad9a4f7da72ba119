"""The errors that a user can fix. The command line prints them as one line."""

import importlib
from collections.abc import Collection
from types import ModuleType


class PrincipalsError(ValueError):
    """Bad input or settings. The message names the cause."""


def require(module: str, extra: str) -> ModuleType:
    """Import an optional dependency, or say which extra brings it."""
    try:
        return importlib.import_module(module)
    except ImportError as error:
        raise PrincipalsError(
            f"this needs {module}: in a clone of principals, run pip install '.[{extra}]'"
        ) from error


def one_of(what: str, name: str, known: Collection[str]) -> str:
    """Return `name` if it is known, and list the choices if it is not."""
    if name not in known:
        raise PrincipalsError(f"unknown {what} {name!r}; choose from {', '.join(known)}")
    return name
