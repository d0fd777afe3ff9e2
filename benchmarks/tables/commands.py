"""The tables of docs/speed.md about whole commands."""

from benchmarks.tables.stored import both_precisions, stored
from distcl.reporting.wording import markdown_table


def parts(name):
    return {key: value for key, value in stored(name).items() if isinstance(value, dict)}


def peer():
    rows = []
    for precision, name in both_precisions("speed/peer").items():
        for case, times in parts(name).items():
            method, network = case.split("-")
            ours, theirs = times["distcl"], times["avalanche"]
            figures = f"{ours:.1f}", f"{theirs:.1f}", f"{theirs / ours:.1f}"
            rows.append([precision, f"`{method}`", f"`{network}`", *figures])
    return markdown_table(["CPU", "Method", "Network", "distcl, s", "Avalanche, s", "Ratio"], rows)


def overheads():
    found = parts("speed/defaults")
    rows = [
        [f"One more run of `{preset}` in a sweep, beyond its own work", f"{seconds:.1f} s"]
        for preset, seconds in found["sweep"].items()
    ]
    predict, importing = found["one image"]["predict"], found["one image"]["import torch"]
    rows.append(
        ["`predict` on one image with an MLP", f"{predict:.1f} s, or {predict / importing:.2f} times torch's import"]
    )
    for preset, times in found["busy"].items():
        ratio = times["crowded"] / times["alone"]
        rows.append(
            [
                f"`{preset}` beside two busy processes",
                f"{times['crowded']:.0f} s, or {ratio:.1f} times as long as alone",
            ]
        )
    return markdown_table(["What", "Cost"], rows)


def by_hand():
    found = {preset: times for preset, times in parts("speed/defaults").items() if "defaults" in times}
    settings, rows = sorted({name for times in found.values() for name in times if "×" in name}), []
    for preset, times in sorted(found.items()):
        others = [times.get(name) for name in settings]
        excess = max(0, times["defaults"] / min(filter(None, others)) - 1)
        cells = [f"{seconds:.1f}" if seconds else "–" for seconds in (times["defaults"], *others)]
        rows.append([f"`{preset}`", times["chosen"], *cells, f"{excess:.0%}"])
    return markdown_table(["Preset", "The defaults take", "Defaults", *settings, "Defaults over the best"], rows)


def verbs():
    found = parts("speed/verbs")
    names = list(found["finetune"]["small"]["cli"])
    rows = [
        [f"`{method}`", size, *(f"{ways['cli'][verb]:.1f} / {ways['python'][verb]:.1f}" for verb in names)]
        for method, sizes in found.items()
        for size, ways in sizes.items()
    ]
    return markdown_table(["Method", "Input", *(f"`{verb}`" for verb in names)], rows)


def dry_runs():
    rows = []
    for preset, times in parts("speed/dry-run").items():
        seconds = (f"{times[key]:.0f}" for key in ("dry run", "estimate", "real"))
        rows.append([f"`{preset}`", *seconds, f"{times['estimate'] / times['real']:.2f}"])
    return markdown_table(["Preset", "The dry run, s", "Its estimate, s", "The real run, s", "Ratio"], rows)


def tuning():
    rows = []
    for data, sweeps in parts("speed/tuning").items():
        for title, found in (("A grid", sweeps["grid"]), ("`--trials`", sweeps["tuned"])):
            counts = str(found["runs"]), str(found["finished"])
            best, seconds = f"{100 * found['best_validation_accuracy']:.1f}", f"{found['seconds']:.0f}"
            rows.append([f"`{data}`", title, *counts, best, seconds])
    return markdown_table(["Data", "Sweep", "Runs", "Finished", "Best validation accuracy", "Seconds"], rows)
