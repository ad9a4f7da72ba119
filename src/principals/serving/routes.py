"""The service's addresses and what each answers."""

import asyncio
import io
import json
import math
from importlib.resources import files

from fastapi import APIRouter, Depends, FastAPI, Request, Response
from prometheus_client import CONTENT_TYPE_LATEST, generate_latest
from starlette.exceptions import HTTPException

from principals.errors import PrincipalsError
from principals.model import Model
from principals.model_file import FORMAT
from principals.serving.access import Access
from principals.serving.judging import Judge
from principals.serving.metrics import Metrics

MAX_UPLOAD_MB = 64.0
_HEADERS = {
    "Cache-Control": "no-store",
    "X-Content-Type-Options": "nosniff",
    "Content-Security-Policy": "default-src 'none'; script-src 'self'; connect-src 'self'; "
    "img-src blob: data:; style-src 'unsafe-inline'; frame-ancestors 'none'",
}


def create_app(
    model: Model, token: str | None = None, min_area: int = 0, max_upload: float = MAX_UPLOAD_MB
) -> FastAPI:
    """The service as an ASGI application. `max_upload` is in megabytes."""
    if len(model.input_spec.lags) > 1:
        raise PrincipalsError(
            "this model compares frames of video, and the service judges single pictures; "
            "give `score` the camera's URL, or a folder to --watch"
        )
    if not 0 < max_upload < math.inf:
        raise PrincipalsError("the largest upload must be more than 0 MB")
    if min_area < 0:
        raise PrincipalsError("the minimum area must be 0 pixels or more")
    metrics = Metrics(model.threshold)
    judge = Judge(model, metrics, min_area, round(max_upload * 1e6))
    app = FastAPI(title="principals", openapi_url=None)
    app.include_router(_public())
    app.include_router(_guarded(model, judge, metrics), dependencies=[Depends(Access(token).check)])

    @app.exception_handler(HTTPException)
    async def refuse(_: Request, error: HTTPException) -> Response:
        metrics.refusals.labels(error.status_code).inc()
        response = _json({"error": error.detail}, error.status_code)
        response.headers.update(error.headers or {})
        return response

    return app


def _public() -> APIRouter:
    """These say nothing of the model, and a browser or a health check sends no token."""
    router, folder = APIRouter(), files("principals.serving")
    html, script = ((folder / name).read_bytes() for name in ("page.html", "page.js"))

    @router.get("/")
    async def page() -> Response:
        return Response(html, headers=_HEADERS, media_type="text/html")

    @router.get("/page.js")
    async def page_script() -> Response:
        return Response(script, headers=_HEADERS, media_type="text/javascript")

    @router.get("/health")
    async def health() -> Response:
        return _json({"status": "ok"})

    return router


def _guarded(model: Model, judge: Judge, metrics: Metrics) -> APIRouter:
    router = APIRouter()

    @router.post("/score")
    async def score(request: Request) -> Response:
        return _json((await judge.verdict(request)).row())

    @router.post("/overlay")
    async def overlay(request: Request) -> Response:
        verdict, png = await judge.verdict(request, overlay=True), io.BytesIO()
        assert verdict.overlay is not None
        await asyncio.to_thread(verdict.overlay.save, png, "PNG", compress_level=1)
        row = verdict.row()
        told = {
            f"Principals-{name.title()}": json.dumps(row[name]) for name in ("score", "anomalous")
        }
        return Response(png.getvalue(), headers=_HEADERS | told, media_type="image/png")

    @router.get("/model")
    async def describe() -> Response:
        heading = {"format": FORMAT, "threshold": model.threshold, "summary": model.summary()}
        return _json(heading | model.describe())

    @router.get("/metrics")
    async def figures() -> Response:
        return Response(generate_latest(metrics.registry), media_type=CONTENT_TYPE_LATEST)

    return router


def _json(content: object, status: int = 200) -> Response:
    return Response(json.dumps(content) + "\n", status, _HEADERS, "application/json")
