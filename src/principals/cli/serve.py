"""`serve`."""

from typing import Annotated

from typer import Option

from principals.cli.common import Device, ModelPath
from principals.cli.judging import MinArea, Threshold, load_model, until_stopped


def serve(
    model_path: ModelPath,
    host: Annotated[str, Option(help="Any address but loopback needs a token.")] = "127.0.0.1",
    port: Annotated[int, Option(min=0, max=65535, help="0 takes any free port.")] = 8000,
    token: Annotated[
        str | None,
        Option(
            envvar="PRINCIPALS_TOKEN",
            help="What clients must send. Prefer the variable: others can see a command line.",
        ),
    ] = None,
    threshold: Threshold = None,
    min_area: MinArea = 0,
    max_upload: Annotated[float, Option(metavar="MB", help="Refuse larger uploads.")] = 64,
    device: Device = "auto",
) -> None:
    """Judge pictures that are posted over HTTP, or dropped on a web page."""
    from principals import serving

    model = load_model(model_path, device, threshold)
    with until_stopped():
        serving.serve(model, host, port, token, min_area, max_upload)
