"""The tables of docs/speed.md."""

from benchmarks.tables.stored import both_precisions, stored
from distcl.reporting.wording import markdown_table


def weighted_speed():
    found = stored("speed/evocl")["weighted"]
    rows = [
        [f"{int(size):,}", f"{row['milliseconds']:.1f}", f"{row['peak_megabytes']:,.0f}"]
        for size, row in found["by_offspring"].items()
    ]
    return markdown_table(["λ", "Milliseconds a generation", "A worker's peak MiB"], rows) + (
        f"\nAt λ 1,024 that is {found['share_of_product_rate']:.0%} of the machine's best float32 matrix-product "
        f"rate of {found['machine_gflops']:.0f} GFLOP/s, and {found['share_of_independent']:.0%} of the throughput "
        "of two independent processes with λ 512 each.\n"
    )


def truncation_speed():
    times = stored("speed/evocl")["truncation_milliseconds"]
    titles = {
        "unsteered": "**distcl**, noise on every weight, 2 Ray workers",
        "steered": "distcl, steered noise, 2 Ray workers",
        "dense": "Dense children in one batch, 2 threads",
        "evotorch": "EvoTorch's PGPE step, 2 threads",
    }
    rows = [[title, f"{times[key]:.1f}", f"{times[key] / times['unsteered']:.1f}"] for key, title in titles.items()]
    return markdown_table(["A generation", "Milliseconds", "Ratio"], rows)


def seed_speed():
    half, found = map(stored, both_precisions("speed/seed").values())
    scoring = found["scoring"]["seconds"]
    cases = {
        "`seed-cifar20`, start to end, on a CPU with bfloat16": (half["ours"]["seconds"], half["plain"]["seconds"]),
        "The same on a CPU without": (found["ours"]["seconds"], found["plain"]["seconds"]),
        "Scoring 2,048 images, 5 experts × 100 classes; plain in batches of 128": (scoring["ours"], scoring["plain"]),
        "The same; plain in one batch": (scoring["ours"], scoring["plain_in_one_batch"]),
    }
    return markdown_table(
        ["", "distcl, s", "Plain, s", "Ratio"],
        [[k, f"{a:.3g}", f"{b:.3g}", f"{b / a:.1f}"] for k, (a, b) in cases.items()],
    )


def esgr_speed():
    share = stored("speed/esgr")["share_of_independent"]
    return f"Two workers train 10 generators at {share:.0%} of two independent processes' throughput.\n"


def cleas_speed():
    found = stored("speed/cleas")
    rates = found["candidates_a_second"]
    titles = {
        "ours": "**distcl**, 2 Ray workers",
        "independent": "Two independent processes",
        "plain": "Masked 784-1000-1000-10 network, 2 threads",
    }
    return markdown_table(
        ["", "Candidates a second", "Ratio"],
        [[t, f"{rates[k]:.2f}", f"{rates[k] / rates['plain']:.1f}"] for k, t in titles.items()],
    )


def photos_cost():
    found = stored("photos/cost")
    keys = ("encoded_megabytes", "decoded_megabytes", "seconds", "peak_megabytes")
    rows = [[f"{int(count):,}", *(f"{found[count][key]:,.0f}" for key in keys)] for count in ("5000", "50000")]
    updates = found["update_seconds"]
    text = f"\nThe 10th update of 10 images takes {updates['10th']:.2f} s, and the 100th {updates['100th']:.2f} s.\n"
    return markdown_table(["Images", "Encoded MiB", "Decoded MiB", "Seconds", "Peak MiB, all processes"], rows) + text


def growth():
    found = stored("speed/growth")
    keys = ("seconds", "peak_megabytes", "summary_kilobytes", "predict_seconds", "predict_peak_megabytes")
    headings = ["Classes", "Run, seconds", "Peak MiB", "`summary.json`, kB", "Predict, seconds", "Peak MiB"]
    rows = [[f"{int(count):,}", *(f"{row[key]:,.0f}" for key in keys)] for count, row in found["classes"].items()]
    tasks, updates, sizes = found["task_seconds"], found["update_seconds"], found["finetune_megabytes"]
    return markdown_table(headings, rows) + (
        f"\nWith two classes a task, 20 tasks take {tasks['20']:.1f} s and 100 take {tasks['100']:.1f} s. "
        f"The 10th update of one class takes {updates['10']:.2f} s, and the 300th {updates['300']:.2f} s.\n"
        f"`finetune` in bfloat16 holds {sizes['20']:,.0f} MiB after 20 tasks, and {sizes['200']:,.0f} MiB after 200.\n"
    )


def large_data():
    keys = ["tasks", "images", "encoded_megabytes", "driver_megabytes", "all_megabytes", "seconds"]
    runs = stored("large-data/tasks")["runs"] + stored("large-data/imagenet")["runs"]
    headings = ["Tasks", "Images", "Encoded MB", "Driver's peak MB", "All processes' peak MB", "Seconds"]
    return markdown_table(headings, [[f"{run[key]:,.0f}" for key in keys] for run in runs])


def driver_scheduling():
    found = stored("speed/driver")
    costs = {f"{int(workers):,}": f"{cost:.1f}" for workers, cost in found["map_microseconds"].items()}
    calls = ", ".join(
        f"{size / 1000:.0f} kB after {int(count):,} calls" for count, size in found["timeline_bytes"].items()
    )
    return markdown_table(["Workers", *costs], [["One `map` without Ray, microseconds a worker", *costs.values()]]) + (
        f"\nThe timeline is all that a checkpoint keeps of past calls. It takes {calls}.\n"
    )


def driver_generation():
    found = stored("speed/driver")["generation_microseconds"]
    rows = [
        [f"`{search}`, {way}", *(f"{costs[search][way]:,.0f}" for costs in found.values())]
        for search in ("truncation", "weighted")
        for way in ("relayed", "direct")
    ]
    return markdown_table(["Workers", *found], rows)


def scaling():
    cells = {}
    for row in stored("speed/scaling")["rows"]:
        cells.setdefault((row["method"], f"{row['population']:,}"), []).append(
            f"{row['sent'] / 1000:,.1f} / {row['received'] / 1000:,.1f} / {row['driver_ms']:.1f}"
        )
    return markdown_table(
        ["kB sent / kB received / ms", "Population", "1 worker", "2", "4", "8", "16"],
        [[*key, *row] for key, row in sorted(cells.items(), key=lambda item: item[0][0])],
    )


def faults():
    found = [each for each in stored("faults").values() if isinstance(each, dict)]
    count, runs, changed = (sum(each[key] for each in found) for key in ("faults", "runs", "runs_changed"))
    kinds = len({kind for each in found for kind in each["by_kind"]})
    return f"{count} faults of {kinds} kinds, in {runs} runs, changed the weights of {changed} runs.\n"
