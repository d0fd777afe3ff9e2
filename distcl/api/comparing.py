"""The verbs for many runs: `sweep` and `report`."""

import os
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any

from distcl.api.outcomes import Run, Sweep
from distcl.engine import sweep_schedule, sweeps, tuning
from distcl.engine.standing import summary_so_far
from distcl.errors import DivergedError, InputError
from distcl.reporting.columns import columns_named
from distcl.reporting.compare import Comparison, Entry
from distcl.reporting.console import logged
from distcl.reporting.outputs import check_output, write_output
from distcl.store.folder import Folder, Location
from distcl.store.run_folder import RunFolder


def sweep(
    configs: Location | Sequence[Location],
    grid: sweeps.Grid = (),
    *,
    out: Location,
    trials: int | None = None,
    address: str | None = None,
    progress: bool = True,
) -> Sweep:
    """Runs every combination side by side. `grid`: `["seed=0,1"]` or `{"seed": [0, 1]}`.

    A config may be a pattern of presets, such as `compare/*`. With a number of `trials` it tunes: it draws so many
    combinations, also from ranges such as `"1e-4..1e-2"`, and stops those that fall behind on validation data.
    """
    sources = [configs] if isinstance(configs, str | os.PathLike) else configs
    members = sweeps.expand(sources, grid) if trials is None else tuning.draw(sources, grid, trials)
    folder = Folder(out)
    sweeps.create(folder, members, tuned=trials is not None)
    return finish_sweep(folder, {}, address, progress, trust_code=True)


def finish_sweep(
    folder: Folder, changes: dict[str, Any], address: str | None, progress: bool, trust_code: bool
) -> Sweep:
    members = sweeps.members_of(folder, changes, trust_code)
    finding = {key: value for key, value in changes.items() if key.startswith("data.")}
    with folder.locked(), logged(folder, progress):
        judge = tuning.Judge(folder) if sweeps.listing(folder).tuned else None
        failures = sweep_schedule.finish(folder, members, address, finding, trust_code, judge)
        comparison, best = _compare([folder.location], so_far=False), None
        if comparison.rows:
            folder.write("results.parquet", comparison.render(".parquet"))
            folder.write("report.html", comparison.render(".html"))
        if judge and not comparison.rows and not failures:
            raise DivergedError("every trial that was not stopped has diverged: try lower learning rates")
        if judge and comparison.rows:
            entry = comparison.best_by_validation().entries[0]
            if entry.value("validation_final_accuracy") is None:
                raise InputError(tuning.NO_VALIDATION)
            best = Run(entry.path, entry.summary)
            (member,) = (each for each in members if folder.child(each.name) == entry.path)
            folder.write("best.yaml", member.config.to_yaml().encode())
    return Sweep(folder.location, comparison, failures, best)


def report(
    paths: Location | Sequence[Location],
    output: Location | None = None,
    *,
    columns: Sequence[str] | str = (),
    names: Mapping[str, str] | Iterable[str] = (),
) -> Comparison:
    """Compares runs and sweeps, the unfinished ones by what they have so far.

    The `output`'s suffix picks a table (HTML, Markdown, CSV, LaTeX or Parquet) or the accuracy curves (PDF or SVG).
    `columns`: such as `["final", "forgetting"]`. `names`: for rows, `{"old": "new"}` or `["old=new"]`.
    """
    if output is not None:
        check_output(Path(output), Comparison.SUFFIXES)
    chosen = columns_named(columns)
    comparison = _compare([paths] if isinstance(paths, str | os.PathLike) else paths, so_far=True)
    if not comparison.rows:
        raise InputError("no run has finished a task yet: wait for that or, if they were stopped, use `distcl resume`")
    comparison.columns = chosen
    comparison.rename(names)
    if output is not None:
        write_output(Path(output), comparison.render(Path(output).suffix.lower()))
    return comparison


def _compare(paths: Iterable[Location], so_far: bool) -> Comparison:
    """With `so_far`, unfinished runs count too."""
    labelled: list[tuple[RunFolder, str]] = []
    stopped, tuned = 0, False
    for folder in map(RunFolder, paths):
        if not folder.has("sweep.json"):
            folder.described_config()  # it may be no run at all
            labelled.append((folder, ""))
            continue
        listing, poor = sweeps.listing(folder), tuning.stopped_trials(folder)
        labelled += [(RunFolder(folder.child(run.name)), run.label) for run in listing.runs if run.name not in poor]
        stopped, tuned = stopped + len(poor), tuned or listing.tuned

    entries, unfinished = [], []
    for run, label in labelled:
        if run.has("summary.json"):
            entries.append(Entry.read(run, run.summary(), label))
        elif so_far and (summary := summary_so_far(run)):
            entries.append(Entry.read(run, summary, label))
        else:
            unfinished.append(Path(run.location).name)
    return Comparison(entries, unfinished, stopped, by_validation=tuned)
