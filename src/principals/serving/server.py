"""Listens on a port and runs the service until it is told to stop."""

import socket

import uvicorn

from principals.errors import PrincipalsError
from principals.model import Model
from principals.serving.access import is_loopback
from principals.serving.routes import MAX_UPLOAD_MB, create_app
from principals.support.progress import log

SHUTDOWN_SECONDS = 60  # so that a client who never reads its answer cannot keep the service up


def serve(
    model: Model,
    host: str = "127.0.0.1",
    port: int = 8000,
    token: str | None = None,
    min_area: int = 0,
    max_upload: float = MAX_UPLOAD_MB,
) -> None:
    """Serve until SIGTERM or Ctrl-C, and then finish the requests that have begun.

    Any `host` but a loopback address needs a `token`. Port 0 takes any free port.
    """
    if token is None and not is_loopback(host):
        raise PrincipalsError(
            f"serving on {host or 'every address'} would let other machines in, so it needs a "
            "token: set PRINCIPALS_TOKEN to a long random text"
        )
    app = create_app(model, token, min_area, max_upload)
    config = uvicorn.Config(
        app, ws="none", log_level="warning", timeout_graceful_shutdown=SHUTDOWN_SECONDS
    )
    with _listener(host, port) as listener:
        shown = f"[{host}]" if ":" in host else host
        log.info("serving on http://%s:%d", shown, listener.getsockname()[1])
        uvicorn.Server(config).run([listener])


def _listener(host: str, port: int) -> socket.socket:
    family = socket.AF_INET6 if ":" in host else socket.AF_INET
    try:
        listener = socket.create_server((host, port), family=family)
    except (OSError, OverflowError) as error:
        raise PrincipalsError(f"cannot listen on {host}, port {port}: {error}") from None
    # Without this, an answer's body waits some 40 ms for its headers to be acknowledged.
    listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
    return listener
