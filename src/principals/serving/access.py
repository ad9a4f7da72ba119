"""Who may use the service: whoever has the token or, with none, programs on this machine."""

import hmac
import ipaddress
import re

from fastapi import HTTPException, Request

from principals.errors import PrincipalsError

SHORTEST_TOKEN = 16


def is_loopback(host: str) -> bool:
    """Whether a name or address can only mean this machine. No name is looked up."""
    try:
        return ipaddress.ip_address(host).is_loopback
    except ValueError:
        return host.lower() == "localhost"


class Access:
    """A dependency of the routes, which refuses a request before its body is read."""

    def __init__(self, token: str | None) -> None:
        if token is not None and not re.fullmatch(rf"[!-~]{{{SHORTEST_TOKEN},}}", token):
            raise PrincipalsError(
                f"a token needs {SHORTEST_TOKEN} or more ASCII characters, and no spaces"
            )
        self.token = token

    async def check(self, request: Request) -> None:
        """Raise 401 or 403 unless the request may go on."""
        if self.token is None:
            _check_local(request)
            return
        scheme, _, given = request.headers.get("authorization", "").partition(" ")
        matches = hmac.compare_digest(given.strip().encode(), self.token.encode())
        if scheme.lower() != "bearer" or not matches:
            advice = "send the service's token in the header 'Authorization: Bearer TOKEN'"
            raise HTTPException(401, advice, {"WWW-Authenticate": "Bearer"})


def _check_local(request: Request) -> None:
    """A web page can make a browser on this machine send requests, so loopback is not enough.

    A page on another site shows in Origin. One whose own name was pointed at 127.0.0.1 (DNS
    rebinding) shows in Host.
    """
    host = request.headers.get("host", "")
    name = re.sub(r":\d+$", "", host).strip("[]")
    if not is_loopback(name) or (request.client and not is_loopback(request.client.host)):
        raise HTTPException(403, "with no token, this service answers only at localhost")
    if request.headers.get("origin", f"http://{host}") != f"http://{host}":
        raise HTTPException(403, "with no token, this service answers no page but its own")
