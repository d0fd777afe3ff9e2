"""Self-contained HTML pages: about a run, a comparison of runs, or an evaluation."""

import base64
import io
from collections.abc import Sequence
from typing import Any

import numpy as np
from jinja2 import Environment, PackageLoader, StrictUndefined
from PIL import Image

from distcl.reporting import plots, wording
from distcl.settings.config import Config

TABLE_CLASSES = 20
"""With more, the confusion matrix is a picture, and its largest cells a list."""
PICTURE_SIDE = 500
TABLE_TASKS = 20
"""With more, the page gives each task's accuracy when it was new and at the end, in place of the whole matrix."""


def grid_png(images: np.ndarray) -> bytes:
    """uint8 [rows, columns, C, H, W] as one picture."""
    rows, columns, channels, height, width = images.shape
    sheet = images.transpose(0, 3, 1, 4, 2).reshape(rows * height, columns * width, channels)
    buffer = io.BytesIO()
    Image.fromarray(sheet[..., 0] if channels == 1 else sheet).save(buffer, "PNG")
    return buffer.getvalue()


def run_page(
    config: Config,
    summary: dict[str, Any],
    metrics: Sequence[Sequence[Any]],
    timeline: Sequence[Sequence[Any]],
    pictures: dict[str, np.ndarray],
) -> str:
    """`pictures`: for each name, some images of every class."""
    curves = _curves(summary)
    charts = {"Accuracy after each task": curves} if curves else {}
    charts |= {chart.title: svg for chart in config.method.charts if (svg := plots.metric_chart(chart, metrics))}
    if timeline:
        charts["What each worker did"] = plots.timeline(timeline)
    strips = {name: [grid_png(row[None]) for row in grid] for name, grid in pictures.items()}
    large = _large_confusion(summary) if len(summary["classes"]) > TABLE_CLASSES else None
    long = len(summary["accuracy_matrix"]) > TABLE_TASKS
    return render("run", summary=summary, config=config, charts=charts, pictures=strips, large=large, long=long)


def run_card(summary: dict[str, Any], path: str) -> str:
    """For a notebook."""
    figure, meaning = wording.headline(summary)
    lines = [
        f"{summary['method']}: {figure}",
        meaning,
        f"{wording.protocol(summary)}; {wording.cost(summary)}; in {path}",
    ]
    figures = wording.Table("", ["", "Test", "Validation"], [list(row) for row in wording.figures(summary)])
    sections = [(figures, _curves(summary)), *((table, None) for table in wording.changes(summary))]
    return render("card", lines=lines, sections=sections)


def with_charts(tables: list[wording.Table], curves: dict[str, plots.Curves]) -> list[tuple[wording.Table, str]]:
    return [(table, plots.accuracy_curves(curves[table.title])) for table in tables]


def _curves(summary: dict[str, Any]) -> str | None:
    curves = {"test": [summary["incremental_accuracy"]], "validation": [summary["validation"]["incremental_accuracy"]]}
    least = 2 if summary["inherited_tasks"] else 1  # an update has figures for the tasks of its first run alone
    curves = {name: seeds for name, seeds in curves.items() if len(seeds[0]) - seeds[0].count(None) >= least}
    return plots.accuracy_curves(curves) if curves else None


def _large_confusion(summary: dict[str, Any]) -> dict[str, Any]:
    """With many classes, a pixel of the picture stands for several."""
    classes, (true, predicted, count) = summary["classes"], np.array(summary["confusion"], int).reshape(-1, 3).T
    side = min(len(classes), PICTURE_SIDE)
    cells = np.zeros((side, side))
    np.add.at(cells, (true * side // len(classes), predicted * side // len(classes)), count)
    totals = np.bincount(true, count, len(classes)).astype(int)
    worst = [cell for cell in np.argsort(-count, kind="stable") if true[cell] != predicted[cell]][:10]
    mistakes = [(classes[true[i]], classes[predicted[i]], count[i], totals[true[i]]) for i in worst]
    return {"picture": plots.confusion(cells / cells.sum(1, keepdims=True).clip(min=1), classes), "mistakes": mistakes}


def _data_uri(content: str | bytes, binary_kind: str = "png") -> str:
    kind, raw = ("svg+xml", content.encode()) if isinstance(content, str) else (binary_kind, content)
    return f"data:image/{kind};base64,{base64.b64encode(raw).decode()}"


def render(name: str, **values: Any) -> str:
    environment = Environment(
        loader=PackageLoader("distcl.reporting", "."), autoescape=True, undefined=StrictUndefined, trim_blocks=True
    )
    environment.filters["data_uri"] = _data_uri
    return environment.get_template(f"{name}.html.jinja").render(wording=wording, **values)
