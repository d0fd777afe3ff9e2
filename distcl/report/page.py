"""`report.html`: one self-contained page about a run."""

import base64
import io
from typing import Any

import numpy as np
from jinja2 import Environment, PackageLoader, StrictUndefined
from PIL import Image

from distcl.report import wording


def grid_png(images: np.ndarray) -> bytes:
    """uint8 [rows, columns, C, H, W] as one picture."""
    rows, columns, channels, height, width = images.shape
    sheet = images.transpose(0, 3, 1, 4, 2).reshape(rows * height, columns * width, channels)
    buffer = io.BytesIO()
    Image.fromarray(sheet[..., 0] if channels == 1 else sheet).save(buffer, "PNG")
    return buffer.getvalue()


def render_page(summary: dict[str, Any], config_yaml: str, pictures: dict[str, np.ndarray]) -> str:
    """`pictures`: for each name, some images of every class."""
    environment = Environment(
        loader=PackageLoader("distcl.report", "."),
        autoescape=True,
        undefined=StrictUndefined,
        trim_blocks=True,
    )
    strips = {name: [base64.b64encode(grid_png(row[None])).decode() for row in grid] for name, grid in pictures.items()}
    template = environment.get_template("page.html.jinja")
    return template.render(summary=summary, config=config_yaml, pictures=strips, wording=wording)
