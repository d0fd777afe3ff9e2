"""The command line: a thin layer over `distcl.api`."""

import gc
import json
import os
import re
import sys
import typing
from collections.abc import Callable
from pathlib import Path
from typing import Annotated, Any

import typer

from distcl.api import comparing, stored, training
from distcl.api.outcomes import Run, Sweep
from distcl.common.signals import interrupt_on_signals
from distcl.errors import DistclError, InputError
from distcl.reporting.columns import COLUMNS
from distcl.reporting.console import print_assessment, print_comparison, print_info, print_summary, showing_progress
from distcl.reporting.outputs import check_output, prediction_lines, render_predictions, write_output
from distcl.settings import DATA_SETS, BuiltInBackbone, registered_methods
from distcl.settings.config import presets

app = typer.Typer(
    help="Continual learning on Ray: teach a classifier new classes without the old data.",
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
)

Folder = Annotated[str, typer.Argument(metavar="DIR", help="A run's folder.")]
Data = Annotated[
    str,
    typer.Argument(metavar="DATA", help="Class folders, a table of files and labels, Parquet, .npz, IDX or a .zip."),
]
Changes = Annotated[list[str] | None, typer.Argument(metavar="[KEY=VALUE]...", help="Changes to the config.")]
Out = Annotated[str, typer.Option(metavar="DIR", help="A new folder: a path, s3://... or gs://...")]
Address = Annotated[str | None, typer.Option(help="A Ray cluster to join, as HOST:PORT or auto; or slurm.")]
Task = Annotated[int | None, typer.Option(help="The images' task, counted from 0.")]
Trust = Annotated[bool, typer.Option("--trust-code", help="Import the Python modules that the run names.")]


@app.command()
def run(
    config: Annotated[str, typer.Argument(metavar="CONFIG", help="A YAML file, or a preset's name.")],
    changes: Changes = None,
    out: Annotated[
        str | None, typer.Option(metavar="DIR", help="A new folder, s3://... or gs://... Default: runs/NAME.")
    ] = None,
    address: Address = None,
    dry_run: Annotated[bool, typer.Option("--dry-run", help="Only show the tasks, workers, memory and time.")] = False,
) -> None:
    """Learn a sequence of tasks."""
    if dry_run:
        print(training.run(config, changes or (), address=address, dry_run=True))
    else:
        _show(training.run(config, changes or (), out=out, address=address))


@app.command()
def resume(
    folder: Folder,
    changes: Changes = None,
    address: Address = None,
    trust_code: Trust = False,
) -> None:
    """Finish an interrupted run or sweep, or repair a damaged one. Only cluster.* and data.source can change."""
    _show(training.resume(folder, changes or (), address=address, trust_code=trust_code))


@app.command()
def update(
    folder: Folder, data: Data, out: Out, changes: Changes = None, address: Address = None, trust_code: Trust = False
) -> None:
    """Learn DATA as one more task, without the old data."""
    _show(training.update(folder, data, changes or (), out=out, address=address, trust_code=trust_code))


@app.command()
def predict(
    folder: Folder,
    inputs: Annotated[list[str], typer.Argument(metavar="INPUT...", help="Images, or folders of them.")],
    output: Annotated[Path | None, typer.Option(help="A .csv or .parquet file. Default: CSV on stdout.")] = None,
    top_k: Annotated[int, typer.Option(metavar="K", help="Give the K most probable classes.")] = 1,
    reject: Annotated[bool, typer.Option("--reject", help="Add novelty, and leave a stranger's label empty.")] = False,
    task: Task = None,
    address: Address = None,
    trust_code: Trust = False,
) -> None:
    """Label images with a run's model."""
    if output:
        check_output(output, [".csv", ".parquet"])
    changes = [each for each in inputs if re.match(r"[\w.]+=", each) and not os.path.lexists(each)]
    files = [each for each in inputs if each not in changes]
    unreadable: list[str] = []
    with (
        showing_progress(bars=bool(output) or not sys.stdout.isatty()),
        stored.opened(folder, address, changes, trust_code) as model,
    ):
        rows = (each.columns() for each in model.stream(files, task, unreadable, top_k=top_k, reject=reject))
        if output:
            write_output(output, render_predictions(rows, output.suffix))
        for line in () if output else prediction_lines(rows):
            sys.stdout.buffer.write(line)
            sys.stdout.buffer.flush()
    if unreadable:
        raise InputError("\n".join(unreadable))


@app.command()
def evaluate(
    folder: Folder,
    data: Data,
    changes: Changes = None,
    as_json: Annotated[bool, typer.Option("--json", help="Print JSON, with fractions from 0 to 1.")] = False,
    against: Annotated[str | None, typer.Option(metavar="OTHER_DIR", help="An earlier run to compare with.")] = None,
    output: Annotated[Path | None, typer.Option(help="A .html or .csv file of the wrong images.")] = None,
    task: Task = None,
    address: Address = None,
    trust_code: Trust = False,
) -> None:
    """Measure accuracy on labelled images, overall and for each class."""
    with showing_progress():
        found = stored.evaluate(
            folder,
            data,
            changes or (),
            task=task,
            against=against,
            output=output,
            address=address,
            trust_code=trust_code,
        )
    _print(found, as_json, print_assessment)


@app.command()
def info(folder: Folder, as_json: Annotated[bool, typer.Option("--json", help="Print JSON.")] = False) -> None:
    """Show what a run's model knows."""
    _print(stored.info(folder), as_json, print_info)


@app.command()
def edit(
    folder: Folder,
    out: Out,
    remove: Annotated[list[str] | None, typer.Option(metavar="NAME", help="A class to forget.")] = None,
    rename: Annotated[
        list[str] | None, typer.Option(metavar="OLD=NEW", help="If NEW is a known class, the two merge.")
    ] = None,
    trust_code: Trust = False,
) -> None:
    """Remove, rename or merge classes, into a new run."""
    with showing_progress():
        edited = stored.edit(folder, out=out, remove=remove or (), rename=rename or (), trust_code=trust_code)
    print(f"Saved in {edited.path}, with {len(edited.summary['classes'])} classes")


@app.command()
def serve(
    folder: Folder,
    changes: Changes = None,
    host: Annotated[str, typer.Option(help="0.0.0.0 lets other machines in.")] = "127.0.0.1",
    port: Annotated[int, typer.Option(help="0 takes a free one.")] = 8000,
    replicas: Annotated[int, typer.Option(help="Copies of the model that share the requests.")] = 1,
    max_megabytes: Annotated[float, typer.Option(help="The limit on a request's body.")] = 32,
    address: Address = None,
    trust_code: Trust = False,
) -> None:
    """Answer POST /predict over HTTP, with whichever run is at DIR."""
    with showing_progress(bars=False):
        stored.serve(
            folder,
            changes or (),
            host=host,
            port=port,
            replicas=replicas,
            max_megabytes=max_megabytes,
            address=address,
            trust_code=trust_code,
        )


@app.command()
def sweep(
    arguments: Annotated[
        list[str], typer.Argument(metavar="CONFIG... [KEY=A,B]...", help="Configs or patterns of presets, then values.")
    ],
    out: Out,
    trials: Annotated[
        int | None, typer.Option(metavar="N", help="Tune: draw N combinations, also from ranges such as 1e-4..1e-2.")
    ] = None,
    address: Address = None,
) -> None:
    """Run every combination of configs and values, side by side; or tune them."""
    grid = [each for each in arguments if "=" in each and not os.path.isfile(each)]  # noqa: PTH113 (Path fails on a long list)
    _show(
        comparing.sweep([each for each in arguments if each not in grid], grid, out=out, trials=trials, address=address)
    )


@app.command()
def report(
    folders: Annotated[list[str], typer.Argument(metavar="DIR...", help="Runs and sweeps.")],
    output: Annotated[
        Path | None, typer.Option(help="A table as .html, .md, .csv, .tex or .parquet, or the curves as .pdf or .svg.")
    ] = None,
    columns: Annotated[str, typer.Option(metavar="A,B", help=f"Some of {', '.join(COLUMNS)}.")] = "",
    name: Annotated[list[str] | None, typer.Option(metavar="OLD=NEW", help="Another name for a row.")] = None,
) -> None:
    """Compare runs, with seeds grouped. An unfinished run shows what it has so far."""
    comparison = comparing.report(folders, output, columns=columns, names=name or ())
    print_comparison(comparison)
    if comparison.warning():
        print(comparison.warning(), file=sys.stderr)


@app.command()
def export(
    folder: Folder,
    output: Annotated[Path, typer.Option(help="A .onnx file.")],
    task: Task = None,
    trust_code: Trust = False,
) -> None:
    """Write the model as one ONNX file, with its preprocessing and class names."""
    stored.export(folder, output, task=task, trust_code=trust_code)


@app.command("list")
def list_names() -> None:
    """Show the presets, methods, data sets and backbones."""
    sections = {
        "Presets": {name: path.read_text("utf-8").partition("\n")[0].lstrip("# ") for name, path in presets().items()},
        "Methods": {name: config.__doc__ or "" for name, config in registered_methods().items()},
        "Data sets": dict.fromkeys(DATA_SETS, ""),
        "Backbones": dict.fromkeys(typing.get_args(BuiltInBackbone), "")
        | {"method.pretrained=NAME": "Any timm model; `method.trainable` lets it learn."},
    }
    for title, entries in sections.items():
        print(title, *(f"  {name:31} {text}".rstrip() for name, text in entries.items()), "", sep="\n")


def _print(found: dict[str, Any], as_json: bool, as_text: Callable[[dict[str, Any]], None]) -> None:
    if as_json:
        print(json.dumps(found, indent=2, ensure_ascii=False))
    else:
        as_text(found)


def _show(result: Run | Sweep) -> None:
    if isinstance(result, Run):
        print_summary(result.summary, result.path)
        return
    print_comparison(result.comparison)
    if result.best:
        print(f"Best on validation data: {result.comparison.best_by_validation().label}. Its config is in best.yaml.")
        print(f"Trials that were stopped early: {result.comparison.stopped}")
    print(f"Saved in {result.path}")
    if result.failures:
        raise DistclError("\n".join(f"{name} failed: {reason}" for name, reason in result.failures.items()))


def main() -> None:
    interrupt_on_signals()
    try:
        app(prog_name="distcl")
    except DistclError as error:
        print(f"distcl: {error}", file=sys.stderr)
        sys.exit(error.exit_status)
    except OSError as error:  # a full disk or a missing permission, wherever it strikes
        print(f"distcl: {error}", file=sys.stderr)
        sys.exit(1)
    finally:
        gc.freeze()  # or Python would search all of torch for garbage as it exits
