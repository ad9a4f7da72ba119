"""What every self-contained HTML page shares."""

import base64
import io
from typing import Any

import jinja2
from matplotlib.figure import Figure
from PIL import Image

THUMBNAIL = 320


def render(template: str, **values: Any) -> str:
    """Fill in a template. Every value is escaped, so users' text stays text."""
    environment = jinja2.Environment(
        loader=jinja2.PackageLoader("principals.report", "."),
        autoescape=True,
        undefined=jinja2.StrictUndefined,
    )
    return environment.get_template(template).render(values)


def uri(picture: Figure | Image.Image) -> str:
    """A picture as an address that holds it."""
    file: Any = io.BytesIO()
    if isinstance(picture, Figure):
        picture.savefig(file, format="png", dpi=130)
    else:
        picture.save(file, "png")
    return "data:image/png;base64," + base64.b64encode(file.getvalue()).decode()
