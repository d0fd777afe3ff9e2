"""Fills the tables of the README and the docs from `results/`: `python -m benchmarks.tables`.

A table stands between `<!-- table: NAME -->` and `<!-- end -->`, and is what the function NAME returns.
"""

import json
import re
import statistics
from pathlib import Path

from distcl.reporting.wording import duration, markdown_table

ROOT = Path(__file__).parent.parent
DATA = {"mnist": "MNIST", "fashion": "Fashion-MNIST"}
COSTS = ["Seeds", "Time", "Parameters", "Stored bytes"]
BOTH = ("final_accuracy", "average_incremental_accuracy")
POSTER = {  # EvoCL's poster: MNIST and Fashion-MNIST in 5 tasks
    "joint": ("98.7", "92.1"),
    "finetune": ("21.6 / 52.8", "27.9 / 40.2"),
    "lwf": ("47.4 / 72.6", "32.1 / 50.9"),
    "ewc": ("44.8 / 69.2", "30.0 / 48.8"),
    "pass": ("44.8 / 55.7", "28.5 / 42.8"),
    "il2a": ("29.4 / 45.5", "28.4 / 43.1"),
    "fetril": ("75.5 / 79.9", "59.5 / 62.0"),
    "fecam": ("76.2 / 81.4", "63.8 / 67.1"),
    "dsal": ("75.4 / 77.0", "68.1 / 64.1"),
    "evocl": ("81.8 / 89.9", "72.0 / 74.9"),
}
EVOCL = {
    "mnist-t5": "81.8 / 89.9",
    "mnist-t3": "92.3 / 95.8",
    "fashion-t5": "72.0 / 74.9",
    "fashion-t3": "77.2 / 78.0",
    "cifar100-t5": "24.8 / 37.2",
    "cifar100-t10": "21.3 / 35.8",
}


def stored(name):
    path = ROOT / f"benchmarks/results/{name}.json"
    return json.loads(path.read_text()) if path.exists() else {}


def needs(name):
    """For a table that has nothing to show without this result."""
    return lambda table: lambda: table() if stored(name) else "This has not been measured.\n"


def seeds(name):
    return [summary for key, summary in stored(name).items() if key.startswith("seed")]


def mean(name, key):
    return statistics.fmean(summary[key] for summary in seeds(name))


def figure(name, *keys, spread=True):
    def one(values):
        return f"{statistics.fmean(values):.1f}" + (
            f" ± {statistics.stdev(values):.1f}" if spread and values[1:] else ""
        )

    return " / ".join(one([100 * summary[key] for summary in seeds(name)]) for key in keys)


def costs(name):
    sizes = (f"{mean(name, key):,.0f}" for key in ("parameters", "stored_bytes"))
    return [str(len(seeds(name))), duration(min(summary["seconds"] for summary in seeds(name))), *sizes]


def table(headings, rows):
    """`rows`: (experiment, a function of its name that gives the cells). Those without a result are left out."""
    return markdown_table([*headings, *COSTS], [[*cells(name), *costs(name)] for name, cells in rows if seeds(name)])


def comparison(data):
    names = {
        path.stem.split("-")[1]: f"compare/{path.stem}" for path in ROOT.glob(f"benchmarks/results/compare/{data}-*")
    }
    names["evocl"] = f"evocl/{data}-t5-default"
    rows = [
        [f"`{method}`", figure(name, *BOTH), POSTER.get(method, ("–", "–"))[data == "fashion"], *costs(name)]
        for method, name in sorted(names.items(), key=lambda item: -mean(item[1], "final_accuracy"))
    ]
    return markdown_table(["Method", "Final / average", "Published", *COSTS], rows)


@needs("compare/mnist-joint")
def mnist():
    return comparison("mnist")


@needs("compare/fashion-joint")
def fashion():
    return comparison("fashion")


def evocl():
    recipes = {"default": "**default**", "frozen": "frozen extractor", "sgd": "SGD", "published": "poster's recipe"}
    rows = []
    for case, published in EVOCL.items():
        data, tasks = case.split("-t")
        for recipe, title in recipes.items():
            if seeds(name := f"evocl/{case}-{recipe}"):
                first = [f"{DATA.get(data, 'CIFAR-100')}, {tasks}", published] if recipe == "default" else ["", ""]
                rows.append([*first, title, figure(name, *BOTH), *costs(name)])
    return markdown_table(["Data, tasks", "Published", "Recipe", "Final / average", *COSTS], rows)


def seed():
    titles = {
        "default": "**default**",
        "one-expert": "one expert",
        "means-only": "means only",
    }
    rows = [
        (f"seed/{key}", lambda n, title=title: [title, figure(n, *BOTH), figure(n, "task_aware_accuracy")])
        for key, title in titles.items()
    ]
    return table(["Recipe", "Final / average", "With task ids"], rows)


def esgr():
    def cells(name):
        config = stored(name)["config"]["method"]
        kept = "–" if config["variant"] == "gens" else f"{config['exemplars']:,}, {config['selection']}"
        balance = "–" if config["variant"] == "reals" else config["balance"]
        return [
            DATA[name[5:].split("-")[0]],
            config["variant"],
            kept,
            balance,
            *(figure(name, key) for key in ("final", "adaptation", "forget_rate")),
        ]

    names = [
        f"esgr/{path.stem}"
        for data in DATA
        for path in sorted(ROOT.glob(f"benchmarks/results/esgr/{data}-*"), key=lambda p: p.stem)
    ]
    return table(
        ["Data", "Variant", "Exemplars", "Balance", "Final", "Adaptation", "Forget Rate"],
        [(name, cells) for name in names],
    )


def cleas():
    published = {"permuted": (96.3, 96.0, 95.1), "rotated": (97.0, 96.7, 96.3)}
    rows = [
        (
            f"cleas/{kind}-{controller}",
            lambda n, cells=(kind, f"`{controller}`", str(value)): [
                *cells[:2],
                str(stored(n)["config"]["method"]["candidates"]),
                figure(n, "final_accuracy"),
                cells[2],
            ],
        )
        for kind, values in published.items()
        for controller, value in zip(("cleas", "nas", "random"), values)
    ]
    return table(["MNIST", "Controller", "Candidates a task", "Accuracy", "Published"], rows)


@needs("kcema/finetune")
def kcema():
    titles = {"default": "**default**", "plain-average": "plain moving average", "finetune": "plain fine-tuning"}

    def points(name, key):
        values = [100 * summary[key] for summary in seeds(name)]
        return f"{statistics.fmean(values):+.2f}" + (f" ± {statistics.stdev(values):.2f}" if values[1:] else "")

    rows = [
        (
            f"kcema/{key}",
            lambda n, title=title: [
                title,
                figure(n, "final_accuracy"),
                points(n, "promotion"),
                points(n, "base_forgetting"),
            ],
        )
        for key, title in titles.items()
    ]
    return table(["Recipe", "Final", "Promotion", "Base forgetting"], rows)


def backbones():
    rows = {name: row for name, row in stored("photos/choice").items() if isinstance(row, dict)}
    readouts = list(next(iter(rows.values())))[1:]
    cells = [
        [f"`{name}`", f"{row['images_a_core_second']:.0f}", *(f"{100 * row[key]:.1f}" for key in readouts)]
        for name, row in rows.items()
    ]
    return markdown_table(["Backbone", "Images a second, one core", *readouts], cells)


@needs("photos/updates")
def photos():
    found = stored("photos/updates")
    cells = [f"{100 * found[key]:.1f}" for key in ("accuracy", "linear_probe")] + [
        f"{found[key]:,}" for key in ("parameters", "stored_bytes")
    ]
    return markdown_table(["After 9 updates", "Linear probe, all at once", "Parameters", "Stored bytes"], [cells])


@needs("photos/cost")
def photos_cost():
    found = stored("photos/cost")
    keys = ("encoded_megabytes", "decoded_megabytes", "seconds", "peak_megabytes")
    rows = [[f"{int(count):,}", *(f"{found[count][key]:,.0f}" for key in keys)] for count in ("5000", "50000")]
    updates = found["update_seconds"]
    text = f"\nThe 10th update of 10 images takes {updates['10th']:.2f} s, and the 100th {updates['100th']:.2f} s.\n"
    return markdown_table(["Images", "Encoded MiB", "Decoded MiB", "Seconds", "Peak MiB, all processes"], rows) + text


def evocl_speed():
    found = stored("speed/evocl")
    times = found["milliseconds"]
    titles = {
        "ours": "**distcl**, 2 Ray workers",
        "unsteered": "distcl, noise on every weight (`mutation.steer=false`)",
        "dense": "Dense children in one batch, 2 threads",
        "evotorch": "EvoTorch's PGPE step, 2 threads",
    }
    rows = [[title, f"{times[key]:.1f}", f"{times[key] / times['ours']:.1f}"] for key, title in titles.items()]
    sizes = [
        [f"{int(size):,}", f"{row['microseconds_each']:.0f}", f"{row['peak_megabytes']:.0f}"]
        for size, row in found["by_offspring"].items()
    ]
    return (
        markdown_table(["A generation", "Milliseconds", "Ratio"], rows)
        + f"\nThat is {found['share_of_product_rate']:.0%} of the machine's matrix-product rate"
        + f" of {found['machine_gflops']:.0f} GFLOP/s."
        + f" A generation of `evocl-fashion` itself, with all three losses, takes {times['preset']:.0f} ms."
        + f" At λ 1,024, two workers reach {found['share_of_independent']:.0%}"
        + " of two independent processes' throughput.\n\n"
        + markdown_table(["λ", "Microseconds an individual", "A worker's peak MiB"], sizes)
    )


def seed_speed():
    found = stored("speed/seed")
    scoring = found["scoring"]["seconds"]
    cases = {
        "`seed-cifar20`, start to end": (found["ours"]["seconds"], found["plain"]["seconds"]),
        "Scoring 2,048 images, 5 experts × 100 classes; plain in batches of 128": (scoring["ours"], scoring["plain"]),
        "The same; plain in one batch": (scoring["ours"], scoring["plain_in_one_batch"]),
    }
    return markdown_table(
        ["", "distcl, s", "Plain, s", "Ratio"],
        [[k, f"{a:.3g}", f"{b:.3g}", f"{b / a:.1f}"] for k, (a, b) in cases.items()],
    )


@needs("speed/esgr")
def esgr_speed():
    share = stored("speed/esgr")["share_of_independent"]
    return f"Two workers train 10 generators at {share:.0%} of two independent processes' throughput.\n"


@needs("speed/cleas")
def cleas_speed():
    found = stored("speed/cleas")
    rates, titles = (
        found["candidates_a_second"],
        {
            "ours": "**distcl**, 2 Ray workers",
            "independent": "Two independent processes",
            "plain": "Masked 784-1000-1000-10 network, 2 threads",
        },
    )
    return markdown_table(
        ["", "Candidates a second", "Ratio"],
        [[t, f"{rates[k]:.2f}", f"{rates[k] / rates['plain']:.1f}"] for k, t in titles.items()],
    )


@needs("speed/scaling")
def scaling():
    cells = {}
    for row in stored("speed/scaling")["rows"]:
        cells.setdefault((row["method"], f"{row['population']:,}"), []).append(
            f"{row['bytes'] / 1000:,.1f} / {row['driver_ms']:.1f}"
        )
    return markdown_table(
        ["kB / ms", "Population", "1 worker", "2", "4", "8", "16"],
        [[*key, *row] for key, row in sorted(cells.items(), key=lambda item: item[0][0])],
    )


@needs("faults")
def faults():
    found = stored("faults")
    return f"{found['faults']} faults in {found['runs']} runs changed the weights of {found['runs_changed']} runs.\n"


def headline():
    cases = [
        ("evocl/mnist-t5-default", "EvoCL", "MNIST, 5 tasks", "81.8"),
        ("evocl/fashion-t5-default", "EvoCL", "Fashion-MNIST, 5 tasks", "72.0"),
        ("seed/default", "SEED", "20 CIFAR-100 classes, 5 tasks", "37.0 (authors' code)"),
        ("esgr/mnist-gens", "ESGR", "MNIST, 5 tasks, no exemplars", "91.3 (DGR)"),
        ("cleas/permuted-cleas", "CLEAS", "Permuted MNIST, 10 tasks, task ids given", "96.3"),
    ]
    rows = [
        [method, data, figure(name, "final_accuracy", spread=False), published]
        for name, method, data, published in cases
    ]
    return markdown_table(["Method", "Protocol", "Final accuracy", "Published"], rows)


def filled(text):
    return re.sub(
        r"(<!-- table: (\w+) -->\n).*?(<!-- end -->)",
        lambda m: f"{m[1]}\n{globals()[m[2]]()}\n{m[3]}",
        text,
        flags=re.DOTALL,
    )


def pages():
    return [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]


if __name__ == "__main__":
    for page in pages():
        page.write_text(filled(page.read_text()))
