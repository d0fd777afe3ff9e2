"""The tables about the `photos` preset."""

from benchmarks.tables.stored import stored
from distcl.reporting.wording import markdown_table

PRESETS = {"photos": "photos/grocery", "photos-large": "photos/grocery-large"}
HEADS = ("lda", "fecam", "dsal", "ranpac", "logistic")


def points(*fractions):
    return [f"{100 * each:.1f}" for each in fractions]


def photos():
    rows = []
    for preset, name in PRESETS.items():
        found = stored(name)
        test = found["test"]
        figures = points(test["accuracy"], found["logistic"], test["mean_confidence"], test["calibration_error"])
        strangers = [f"{found[key]:.3f}" if key in found else "–" for key in ("near_auroc", "far_auroc")]
        rows.append([f"`{preset}`", *figures, *strangers, f"{found['stored_bytes']:,}"])
    headings = ["Accuracy", "Logistic regression", "Mean confidence", "Calibration error", "Near AUROC", "Far AUROC"]
    return markdown_table(["Preset", *headings, "Stored bytes"], rows)


def photos_trust():
    found, rows = stored("photos/grocery"), []
    sets = {"held_out": "Groceries, held out", "cifar100": "CIFAR-100, held out", "test": "Groceries, test split"}
    for key, title in sets.items():
        each = found[key]
        figures = points(each["accuracy"], each["calibration_error"], each["rejected"])
        losses = [f"{100 * each[kind]:.2f}" for kind in ("expected_loss", "measured_loss")]
        rows.append([title, f"{each['images']:,}", *figures, *losses, f"{each['correlation']:z.2f}"])
    headings = ["Images", "Accuracy", "Calibration error", "Rejected", "Expected loss", "Measured loss", "Correlation"]
    return markdown_table(["Measured on", *headings], rows)


def photos_choice():
    found = {(row["size"], row["features"], row["data"]): row for row in stored("photos/choice")["rows"]}
    rows = []
    for size, features in dict.fromkeys(key[:2] for key in found):
        both = [found[size, features, data] for data in ("grocery", "cifar100")]
        cells = [" / ".join(points(*(row[head] for row in both))) if head in both[0] else "–" for head in HEADS]
        rows.append([str(size), f"`{features}`", *cells])
    return markdown_table(["Pixels", "Features", *(f"`{head}`" for head in HEADS[:-1]), "Logistic regression"], rows)


def calibration():
    found = {name: row for name, row in stored("photos/calibration").items() if isinstance(row, dict)}
    rows = [[f"`{name}`", *points(row["uncalibrated"], row["run"], row["update"])] for name, row in found.items()]
    return markdown_table(["Method", "Uncalibrated", "After a run", "After an update"], rows)


def photos_speed():
    rows = []
    for name, found in stored("photos/speed").items():
        for precision in ("float32", "bfloat16") if isinstance(found, dict) else ():
            for verb, plain, ours in zip(("Learning", "Labelling"), found["plain"], found.get(precision, ())):
                times = f"{plain:.0f}", f"{ours:.0f}", f"{plain / ours:.2f}"
                rows.append([f"{found['images']}, {name}", verb, precision, *times])
    return markdown_table(["Photos", "Job", "Precision", "Plain script, s", "distcl, s", "Ratio"], rows)


def serving():
    found = stored("photos/serving")
    wait, rate, megabytes = found["milliseconds"], found["images_a_second"], found["megabytes"]
    rows = [
        [title, f"{wait[key]:.1f}", f"{rate[key]:.1f}"]
        for key, title in (("bare", "`Model.predict`"), ("served", "`distcl serve`"))
    ]
    statuses = ", ".join(f"{count:,} with status {status}" for status, count in found["statuses"].items())
    text = (
        f"\nThe long load's answers were {statuses}. All processes together held {megabytes[0]:,.0f} MiB after its "
        f"first tenth, {megabytes[4]:,.0f} after the fifth, and {megabytes[-1]:,.0f} at its end.\n"
    )
    return markdown_table(["", "One photo, ms", "Photos a second"], rows) + text
