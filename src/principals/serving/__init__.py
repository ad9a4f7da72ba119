"""A model as an HTTP service. This needs the `serve` extra."""

from principals.errors import require

for _module in ("fastapi", "uvicorn", "prometheus_client", "python_multipart"):
    require(_module, "serve")

from principals.serving.routes import create_app  # noqa: E402
from principals.serving.server import serve  # noqa: E402

__all__ = ["create_app", "serve"]
