"""The command line: a thin layer over `distcl.api`."""

import signal
import sys
import typing
from pathlib import Path
from typing import Annotated

import typer

from distcl import api
from distcl.config import presets
from distcl.errors import DistclError, InputError
from distcl.methods import METHODS
from distcl.report.console import print_summary
from distcl.report.predictions import check_output, write_predictions
from distcl.settings import DATA_SETS, Backbone

app = typer.Typer(
    help="Continual learning on Ray: teach a classifier new classes without the old data.",
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
)

Folder = Annotated[str, typer.Argument(metavar="DIR", help="A run's folder.")]
Changes = Annotated[list[str] | None, typer.Argument(metavar="[KEY=VALUE]...", help="Changes to the config.")]
Address = Annotated[str | None, typer.Option(help="A Ray cluster to join. Default: a private one, on this machine.")]


@app.command()
def run(
    config: Annotated[str, typer.Argument(metavar="CONFIG", help="A YAML file, or a preset's name.")],
    changes: Changes = None,
    out: Annotated[str | None, typer.Option(metavar="DIR", help="A new folder. Default: runs/NAME.")] = None,
    address: Address = None,
) -> None:
    """Learn a sequence of tasks."""
    result = api.run(config, changes or (), out=out, address=address)
    print_summary(result.summary, result.path)


@app.command()
def resume(folder: Folder, changes: Changes = None, address: Address = None) -> None:
    """Finish an interrupted run. Only cluster.* keys can change."""
    result = api.resume(folder, changes or (), address=address)
    print_summary(result.summary, result.path)


@app.command()
def predict(
    folder: Folder,
    inputs: Annotated[list[Path], typer.Argument(metavar="INPUT...", help="Images, or folders of them.")],
    output: Annotated[Path | None, typer.Option(help="A .csv or .parquet file. Default: CSV on stdout.")] = None,
    task: Annotated[int | None, typer.Option(help="The images' task, counted from 0.")] = None,
) -> None:
    """Label images with a run's model."""
    check_output(output)
    unreadable: list[str] = []
    write_predictions(api.load(folder).predict(inputs, task, unreadable), output)
    if unreadable:
        raise InputError("\n".join(unreadable))


@app.command("list")
def list_names() -> None:
    """Show the presets, methods, data sets and backbones."""
    sections = {
        "Presets": {name: path.read_text("utf-8").partition("\n")[0].lstrip("# ") for name, path in presets().items()},
        "Methods": {name: config.__doc__ or "" for name, config in METHODS.items()},
        "Data sets": dict.fromkeys(DATA_SETS, ""),
        "Backbones": dict.fromkeys(typing.get_args(Backbone), ""),
    }
    for title, entries in sections.items():
        print(title, *(f"  {name:31} {text}".rstrip() for name, text in entries.items()), "", sep="\n")


def _interrupt(number: int, frame: object) -> None:
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # a second Ctrl-C must not cut the clean-up short
    raise KeyboardInterrupt


def main() -> None:
    signal.signal(signal.SIGINT, _interrupt)
    try:
        app(prog_name="distcl")
    except DistclError as error:
        print(f"distcl: {error}", file=sys.stderr)
        sys.exit(error.exit_status)
