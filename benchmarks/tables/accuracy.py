"""The tables of docs/results.md and the README."""

import statistics
from typing import NamedTuple

from benchmarks.experiments import EXPERIMENTS
from benchmarks.tables.stored import COSTS, costs, figure, mean, stored
from distcl.reporting.wording import markdown_table

DATA = {"mnist": "MNIST", "fashion": "Fashion-MNIST", "cifar100": "CIFAR-100"}
BOTH = ("final_accuracy", "average_incremental_accuracy")
PUBLISHED = {  # MNIST and Fashion-MNIST in 5 tasks
    "joint": ("98.7", "92.1"),
    "finetune": ("21.6 / 52.8", "27.9 / 40.2"),
    "lwf": ("47.4 / 72.6", "32.1 / 50.9"),
    "ewc": ("44.8 / 69.2", "30.0 / 48.8"),
    "pass": ("44.8 / 55.7", "28.5 / 42.8"),
    "il2a": ("29.4 / 45.5", "28.4 / 43.1"),
    "fetril": ("75.5 / 79.9", "59.5 / 62.0"),
    "fecam": ("76.2 / 81.4", "63.8 / 67.1"),
    "dsal": ("75.4 / 77.0", "68.1 / 64.1"),
    "dgr": ("91.3", "–"),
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
POPULATIONS = {16: "16", 128: "default", 1024: "1024"}
SEARCHES = {"weighted": "`weighted`", "truncation": "`truncation`", "pgpe": "EvoTorch's PGPE"}


class Point(NamedTuple):
    seconds: float
    accuracy: float
    spread: float


def named(prefix):
    """The experiments that start so, by the rest of their names."""
    return {name.removeprefix(prefix): name for name in EXPERIMENTS if name.startswith(prefix)}


def comparison(data):
    names = named(f"compare/{data}-") | {"evocl": f"evocl/{data}-t5-default"}
    rows = []
    for method, name in sorted(names.items(), key=lambda item: -mean(item[1], "final_accuracy")):
        published = PUBLISHED.get(method, ("–", "–"))[data == "fashion"]
        rows.append([f"`{method}`", figure(name, *BOTH), published, *costs(name)])
    return markdown_table(["Method", "Final / average", "Published", *COSTS], rows)


def mnist():
    return comparison("mnist")


def fashion():
    return comparison("fashion")


def evocl():
    recipes = {
        "default": "**`weighted`**, λ 128",
        "16": "`weighted`, λ 16",
        "1024": "`weighted`, λ 1,024",
        "adam": "Adam",
        "frozen": "frozen extractor",
        "truncation": "`truncation`",
        "large": "`evocl-mnist-large`",
    }
    rows = []
    for case, published in EVOCL.items():
        data, tasks = case.split("-t")
        for position, (recipe, name) in enumerate(named(f"evocl/{case}-").items()):
            first = ["", ""] if position else [f"{DATA[data]}, {tasks}", published]
            rows.append([*first, recipes[recipe], figure(name, *BOTH), *costs(name)])
    return markdown_table(["Data, tasks", "Published", "Recipe", "Final / average", *COSTS], rows)


def search_points(search):
    """The mean over seeds, for each of a search's budgets."""
    budgets = {}
    for name, run in stored("evocl/search").items():
        if name.startswith(f"{search}/"):
            budgets.setdefault(name.split("/")[1], []).append(run)
    points = []
    for runs in budgets.values():
        percents, seconds = [100 * run["test"] for run in runs], [run["seconds"] for run in runs]
        points.append(Point(statistics.fmean(seconds), statistics.fmean(percents), statistics.stdev(percents)))
    return sorted(points)


def search():
    rows = [
        [title, f"{point.seconds:.1f}", f"{point.accuracy:.1f} ± {point.spread:.1f}"]
        for name, title in SEARCHES.items()
        for point in search_points(name)
    ]
    return markdown_table(["Search", "CPU seconds", "Final accuracy"], rows)


def poster():
    names = {
        "The extractor evolves, as on the poster; on a GPU": "gpu/evocl/dense-poster-mnist",
        "The same with noise of rank 1 and no weight penalty": "evocl/poster-mnist",
        "The extractor never mutates, as in the author's code": "evocl/poster-mnist-frozen",
    }
    rows = [[title, figure(name, *BOTH), EVOCL["mnist-t5"], *costs(name)] for title, name in names.items()]
    return markdown_table(["`paper/evocl-mnist`", "Final / average", "Published", *COSTS], rows)


def grocery():
    titles = {"evocl": "**`evocl-grocery`**", "frozen": "frozen insert"}
    rows = [[titles.get(key, f"`{key}`"), figure(name, *BOTH), *costs(name)] for key, name in named("grocery/").items()]
    return markdown_table(["Method", "Final / average", *COSTS], rows)


def seed():
    titles = {"default": "**default**", "one-expert": "one expert", "means-only": "means only"}
    rows = [
        [
            titles[key],
            figure(name, *BOTH, "task_aware_accuracy"),
            "37.0 / 53.5 / 69.3" if key == "default" else "–",
            *costs(name),
        ]
        for key, name in named("seed/").items()
    ]
    return markdown_table(["Recipe", "Final / average / with task ids", "Authors' code", *COSTS], rows)


def esgr():
    rows = []
    for data in ("mnist", "fashion"):
        for _, name in sorted(named(f"esgr/{data}-").items()):
            config = stored(name)["config"]["method"]
            kept = "–" if config["variant"] == "gens" else f"{config['exemplars']:,}, {config['selection']}"
            balance = "–" if config["variant"] == "reals" else config["balance"]
            figures = (figure(name, key) for key in ("final", "adaptation", "forget_rate"))
            rows.append([DATA[data], config["variant"], kept, balance, *figures, *costs(name)])
    return markdown_table(
        ["Data", "Variant", "Exemplars", "Balance", "Final", "Adaptation", "Forget Rate", *COSTS], rows
    )


def replay():
    rows = []
    for data in ("mnist", "fashion"):
        names = {f"`{method}`": name for method, name in named(f"replay/{data}-").items()}
        for title, name in (names | {"`esgr`'s `reals`": f"esgr/{data}-reals-2000"}).items():
            rows.append([DATA[data], title, figure(name, *BOTH), *costs(name)])
    return markdown_table(["Data", "Method", "Final / average", *COSTS], rows)


def ranpac():
    names = {"ranpac/cifar100": ("`ranpac`", "89.0"), "ranpac/cifar100-lda": ("`lda`, the head of `photos`", "–")}
    rows = [
        [title, figure(name, *BOTH), published, f"{mean(name, 'stored_bytes'):,.0f}"]
        for name, (title, published) in names.items()
    ]
    return markdown_table(["Head", "Final / average", "Published", "Stored bytes"], rows)


def cleas():
    rows = []
    for kind, published in {"permuted": (96.3, 96.0, 95.1), "rotated": (97.0, 96.7, 96.3)}.items():
        for (controller, name), value in zip(named(f"cleas/{kind}-").items(), published):
            candidates = stored(name)["config"]["method"]["candidates"]
            rows.append(
                [kind, f"`{controller}`", str(candidates), figure(name, "final_accuracy"), str(value), *costs(name)]
            )
    return markdown_table(["MNIST", "Controller", "Candidates a task", "Accuracy", "Published", *COSTS], rows)


def kcema():
    titles = {"default": "**default**", "plain-average": "plain moving average", "finetune": "plain fine-tuning"}
    rows = []
    for key, name in named("kcema/").items():
        points = (figure(name, each, form="+.2f") for each in ("promotion", "base_forgetting"))
        rows.append([titles[key], figure(name, "final_accuracy"), *points, *costs(name)])
    return markdown_table(["Recipe", "Final", "Promotion", "Base forgetting", *COSTS], rows)


def trainable():
    names = [name for name in EXPERIMENTS if name.startswith("trainable/")]
    rows = []
    for name in names:
        part, _, factor = name.removeprefix("trainable/").partition("-")
        validation = 100 * stored(name)["seed 0"]["validation"]["final_accuracy"]
        title = f"`{part}`" + (f", `pretrained_lr={factor}`" if factor else "")
        rows.append([title, f"{validation:.1f}", figure(name, "final_accuracy")])
    return markdown_table(["What learns", "Validation", "Test"], rows)


def headline():
    cases = [
        ("evocl/mnist-t5-default", "EvoCL", "MNIST, 5 tasks", "81.8"),
        ("evocl/fashion-t5-default", "EvoCL", "Fashion-MNIST, 5 tasks", "72.0"),
        ("evocl/cifar100-t5-default", "EvoCL", "CIFAR-100, 5 tasks", "24.8"),
        ("seed/default", "SEED", "20 CIFAR-100 classes, 5 tasks", "37.0 (authors' code)"),
        ("esgr/mnist-gens", "ESGR", "MNIST, 5 tasks, no exemplars", "91.3 (DGR)"),
        ("cleas/permuted-cleas", "CLEAS", "Permuted MNIST, 10 tasks, task ids given", "96.3"),
    ]
    rows = [[method, data, figure(name, "final_accuracy"), published] for name, method, data, published in cases]
    return markdown_table(["Method", "Protocol", "Final accuracy", "Published"], rows)
