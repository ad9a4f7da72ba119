"""Tells a URL from a path, and names it without giving away a password."""

import re

_PARTS = re.compile(r"([a-z][a-z0-9+]+)://([^/?#]*)(.*)", re.IGNORECASE | re.DOTALL)


def is_url(data: object) -> bool:
    """Whether this is text of the form `scheme://...`."""
    return isinstance(data, str) and bool(_PARTS.match(data))


def without_secrets(url: str) -> str:
    """The scheme, host and port alone. Cameras take passwords in the path and the query too."""
    if not (parts := _PARTS.match(url)):
        return "..."
    scheme, authority, rest = parts.groups()
    host = authority.rpartition("@")[2]
    # A later @ may end a password that holds a slash, and then `host` is a piece of that password.
    is_host = "@" not in rest and re.fullmatch(r"([\w.-]+|\[[\w:.%]+\])(:\d+)?", host)
    return f"{scheme}://{host if is_host else '...'}"
