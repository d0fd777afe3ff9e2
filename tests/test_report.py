import csv
import html
import re

import numpy as np
import pyarrow.parquet as pq
import pytest
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

import distcl
from distcl.reporting.compare import Comparison, Entry
from distcl.reporting.plots import confusion, metric_chart
from distcl.settings import registered_methods
from tests.helpers import HEADLINE, digits, run, tiny

NASTY = '<b>&"é'


@pytest.mark.plots
@pytest.mark.parametrize("method", [*HEADLINE, "kcema"])
def test_a_run_s_page_stands_alone_and_shows_its_method(method, tmp_path):
    images, labels = digits()
    np.savez(tmp_path / "a.npz", x=images, y=np.array([NASTY, *"abcde"])[labels])
    summary = run(tiny(method, tmp_path / "a.npz"), tmp_path / "run").summary
    page = (tmp_path / "run/report.html").read_text()
    assert f"<h1>{method}: {100 * summary['final_accuracy']:.1f}%</h1>" in page
    assert f"task ids {'given' if method == 'cleas' else 'withheld'}" in page
    assert "<b>" not in page and "&lt;b&gt;&amp;&#34;é" in page and "<script" not in page
    assert all(source.startswith("data:") for source in re.findall(r'(?:src|href)="([^"]*)', page))
    assert page.count("image/svg+xml") == 2 + len(registered_methods()[method].charts)
    assert page.count("image/png") == 6 * (method == "esgr")


def test_losses_of_different_sizes_all_show():
    losses = {"current": 0.1, "past": 0.0, "mse": 1e-4}
    rows = [(1, "evolution", name, step, value) for name, value in losses.items() for step in range(3)]
    svg = metric_chart(registered_methods()["evocl"].charts[0], rows)
    assert {"0.0001", "0.001", "0.01", "0.1"} <= set(re.findall(">([^<]*)</text>", svg)) and "$" not in svg


def test_seeds_are_grouped_and_protocols_kept_apart(data, tmp_path):
    cases = [["seed=0"], ["seed=1"], ["seed=2"], ["method.train.lr=0.1"], ["scenario.tasks=2"], ["data.validation=0.2"]]
    runs = [run(tiny("finetune", data), tmp_path / str(n), *changes) for n, changes in enumerate(cases)]
    comparison = distcl.report([*runs, runs[0]], tmp_path / "table.parquet")
    assert sorted(map(len, comparison.tables.values())) == [1, 1, 2]
    (row,) = (row for row in pq.read_table(tmp_path / "table.parquet").to_pylist() if row["seeds"] == 3)
    values = [each.summary["final_accuracy"] for each in runs[:3]]
    assert row["run"] == "finetune train.lr=0.01"
    assert (row["final_accuracy"], row["final_accuracy_std"]) == pytest.approx(
        (np.mean(values), np.std(values, ddof=1))
    )


@pytest.mark.parametrize(
    ("names", "shade", "seeds"), [("abcdef", 0, [2]), ("abcdeg", 0, [1, 1]), ("abcdef", 1, [1, 1])]
)
def test_a_file_whose_content_changed_is_another_protocol(names, shade, seeds, tmp_path):
    images, labels = digits()
    runs = []
    for seed, (x, y) in enumerate([(images, "abcdef"), (images + shade, names)]):
        np.savez(tmp_path / "a.npz", x=x, y=np.array([*y])[labels])
        config = tiny("finetune", tmp_path / "a.npz")
        runs.append(run(config, tmp_path / str(seed), f"seed={seed}", "scenario.class_order=shuffled"))
    assert [len(row.entries) for (row,) in distcl.report(runs).tables.values()] == seeds


def test_the_headline_is_no_upper_bound(reference):
    comparison = distcl.report([reference("joint"), reference("finetune")])
    assert comparison.rows[0].label == "joint" and comparison.headline()[0].startswith("finetune: ")


@pytest.mark.plots
def test_updates_are_compared_on_their_newest_task(reference, tmp_path):
    images, labels = digits(8)
    np.savez(tmp_path / "a.npz", x=images[labels > 5], y=labels[labels > 5])
    updated = distcl.update(reference("finetune"), tmp_path / "a.npz", out=tmp_path / "run", progress=False)
    figure, meaning = distcl.report(updated).headline()
    covered = f"on the newest task's {np.sum(updated.summary['confusion_matrix'])} test images"
    assert figure == f"finetune: {100 * updated.summary['accuracy_matrix'][-1][-1]:.1f}%" and covered in meaning
    assert (
        re.search("<h1>(.*)</h1>", html.unescape((tmp_path / "run/report.html").read_text()))[1]
        == f"{figure} {covered}"
    )


@pytest.mark.parametrize(("shade", "seeds"), [(0, [2]), (1, [1, 1])])
def test_updates_of_other_earlier_data_are_another_protocol(shade, seeds, tmp_path):
    images, labels = digits(8)
    np.savez(tmp_path / "new.npz", x=images[labels > 5], y=labels[labels > 5])
    updates = []
    for seed, x in enumerate([images, images + shade]):
        np.savez(tmp_path / "old.npz", x=x[labels <= 5], y=labels[labels <= 5])
        old = run(tiny("finetune", tmp_path / "old.npz"), tmp_path / f"old{seed}", f"seed={seed}")
        updates.append(distcl.update(old, tmp_path / "new.npz", out=tmp_path / f"new{seed}", progress=False))
    assert [len(row.entries) for (row,) in distcl.report(updates).tables.values()] == seeds


def test_swept_cluster_keys_get_rows_and_unfinished_runs_a_mention(reference):
    entry = distcl.report(reference("finetune")).rows[0].entries[0]
    entries = [Entry(entry.config, entry.summary, f"a cluster.workers={count}") for count in (1, 2)]
    comparison = Comparison(entries, ["b_seed=1"])
    assert len(comparison.rows) == 2 and b"unfinished: b_seed=1" in comparison.render(".html")


def test_labels_stay_text_in_every_format(reference):
    entry = distcl.report(reference("finetune")).rows[0].entries[0]
    comparison = Comparison([Entry(entry.config, entry.summary, label) for label in ["=a_$1$|<b>%"]])
    assert list(csv.DictReader(comparison.csv().splitlines()))[0]["run"] == "'=a_$1$|<b>%"  # noqa: RUF015
    assert r"| =a\_$1$\|\<b\>% " in comparison.markdown()
    assert r"=a\_\$1\$\textbar{}\ensuremath{<}b\ensuremath{>}\% " in comparison.latex()
    assert b"<b>" not in comparison.render(".html")


def test_a_latex_table_has_the_chosen_columns_and_names_and_the_best_in_bold(reference, tmp_path):
    runs, names = [reference(name) for name in ("joint", "lda", "finetune")], ["lda=LDA, λ=0", "joint=Joint"]
    distcl.report(runs, tmp_path / "t.tex", columns="final, forgetting", names=names)
    lines = (line.removesuffix("\\\\") for line in (tmp_path / "t.tex").read_text().splitlines() if "&" in line)
    rows = {name.strip(): [cell.strip() for cell in cells] for name, *cells in (line.split("&") for line in lines)}
    final, forgetting = (f"{100 * runs[1].summary[key]:.1f}" for key in ("final_accuracy", "forgetting"))
    assert rows.pop("Run") == ["Final", "Forgetting"] and rows.keys() == {"Joint", r"LDA, $\lambda$=0", "finetune"}
    assert rows.pop(r"LDA, $\lambda$=0") == [rf"\textbf{{{final}}}", rf"\textbf{{{forgetting}}}"]
    assert "textbf" not in str(rows)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"columns": "finl"}, "did you mean 'final'"),
        ({"names": ["ld=A"]}, "did you mean 'lda'"),
        ({"names": "A"}, "OLD=NEW"),
    ],
)
def test_unknown_columns_and_rows_are_refused(options, message, reference):
    with pytest.raises(distcl.InputError, match=message):
        distcl.report(reference("lda"), **options)


def test_the_figure_has_a_band_over_seeds_and_no_type_3_font(data, reference, tmp_path):
    runs = [reference("lda"), reference("finetune"), run(tiny("finetune", data), tmp_path / "run", "seed=1")]
    for name in ("a.pdf", "a.svg"):
        distcl.report(runs, tmp_path / name, names={"lda": "$x^$"})
    pdf, svg = (tmp_path / "a.pdf").read_bytes(), (tmp_path / "a.svg").read_text()
    assert pdf.startswith(b"%PDF") and b"/Type3" not in pdf
    assert svg.count("fill-opacity: 0.15") == 1 and "$x^$" in svg and 'width="237.6pt"' in svg


def test_seeds_that_draw_other_classes_share_a_row(data, tmp_path):
    part = "scenario.classes=4", "scenario.tasks=2", "scenario.class_order=shuffled"
    runs = [run(tiny("lda", data), tmp_path / str(seed), *part, f"seed={seed}") for seed in (0, 1)]
    assert set(runs[0].summary["classes"]) != set(runs[1].summary["classes"])
    assert [len(row.entries) for row in distcl.report(runs).rows] == [2]


def test_a_large_confusion_matrix_names_its_classes():
    svg = confusion(np.eye(100), [f"<class {label}>" for label in range(100)])
    assert all(svg.count(f"&lt;class {label}&gt;") == 2 for label in range(100))


def test_tensorboard_gets_the_accuracy(data, tmp_path):
    summary = run(tiny("finetune", data), tmp_path, "tensorboard=true").summary
    events = EventAccumulator(str(tmp_path / "tensorboard")).Reload().Scalars("test/accuracy")
    assert [event.value for event in events] == pytest.approx(summary["incremental_accuracy"])
