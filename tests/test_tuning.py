import json

import numpy as np
import pytest
import yaml
from ray import tune

import distcl
from distcl.engine.tuning import Judge, draw
from distcl.settings.config import load_config
from distcl.store.folder import Folder
from tests.helpers import tiny


def drawn(grid, trials=200):
    return [each.config.method for each in draw(["lwf-digits"], grid, trials)]


def test_ranges_are_drawn_by_their_key_s_type_and_their_width():
    grid = ["method.train.lr=1e-4..1e-1", "method.distillation=0..2", "method.latent=4..6", "method.widths=[8],[8,8]"]
    methods = drawn(grid)
    assert len(methods) == 200 and methods == drawn(grid)
    assert np.median([np.log10(each.train.lr) for each in methods]) == pytest.approx(-2.5, abs=0.3)
    assert np.mean([each.distillation for each in methods]) == pytest.approx(1, abs=0.15)
    assert len({each.distillation for each in methods}) > 50
    assert {each.latent for each in methods} == {4, 5, 6} and {len(each.widths) for each in methods} == {1, 2}


def test_draws_stay_in_their_range_and_listed_values_as_they_are():
    def momenta(values):
        return {each.config.method.momentum for each in draw(["kcema-digits"], {"method.momentum": values}, 40)}

    assert momenta([0.999, 0.9995, 0.9999]) == {0.999, 0.9995, 0.9999}
    narrow = momenta("0.99..0.9999")
    assert len(narrow) == 40 and 0.99 <= min(narrow) < max(narrow) <= 0.9999
    assert len({each.alpha for each in drawn(["method.name=derpp", "method.alpha=0..1"], 9)}) == 9


def test_configs_with_other_protocols_are_not_tuned_together():
    with pytest.raises(distcl.InputError, match=r"data\.source cannot be tuned"):
        draw(["lwf-digits", "compare/lwf"], [], 2)


@pytest.mark.parametrize(
    ("grid", "message"),
    [
        (["method.train.lr=1e30,1e31"], "has diverged"),
        (["method.train.lr=0.1,0.01", "data.validation=0", "scenario.tasks=1"], "raise data.validation"),
    ],
)
def test_no_best_trial_is_named_without_figures(grid, message, tmp_path):
    with pytest.raises(distcl.DistclError, match=message):
        distcl.sweep("finetune-digits", [*grid, "cluster.max_cpus=1"], trials=2, out=tmp_path, progress=False)
    assert not (tmp_path / "best.yaml").exists()


def test_a_small_space_is_tried_once_and_tune_s_own_ranges_serve():
    assert sorted(each.latent for each in drawn({"method.latent": tune.qrandint(8, 24, 8)}, 10)) == [8, 16, 24]


@pytest.mark.parametrize(
    ("grid", "trials", "message"),
    [
        (["method.train.lr=1e-3..1e-2"], None, "add --trials"),
        (["method.train.lr=1..0.1"], 3, "from the lower end"),
        (["seed=0,1"], 3, "seed cannot be tuned"),
        (["method.train.lr=0.1"], 3, "something to tune"),
        (["method.latent=4,8"], 0, "--trials 0"),
    ],
)
def test_refusals(grid, trials, message, tmp_path):
    with pytest.raises(distcl.InputError, match=message):
        distcl.sweep("lwf-digits", grid, trials=trials, out=tmp_path / "sweep")
    assert not (tmp_path / "sweep").exists()


def test_a_resumed_judge_remembers_and_none_stops_after_one_task(tmp_path):
    assert [Judge(Folder(tmp_path)).goes_on(name, 1, accuracy) for name, accuracy in zip("ab", (0.9, 0.1))] == [
        True
    ] * 2
    verdicts = [Judge(Folder(tmp_path)).goes_on(name, 2, accuracy) for name, accuracy in zip("abc", (0.8, 0.7, 0.9))]
    assert verdicts == [True, False, True]
    with pytest.raises(distcl.InputError, match=r"raise data\.validation"):
        Judge(Folder(tmp_path)).goes_on("d", 1, None)


def test_a_tuned_sweep_stops_poor_trials_chooses_by_validation_and_resumes(data, tmp_path):
    (tmp_path / "c.yaml").write_text(
        yaml.safe_dump(tiny("replay", data) | {"data": {"source": str(data), "validation": 0.3}})
    )
    out, grid = tmp_path / "sweep", {"method.train.lr": ["1e-5..0.1"] * 5 + [1e30]}
    result = distcl.sweep(tmp_path / "c.yaml", grid, trials=12, out=out, progress=False)
    verdicts = json.loads((out / "trials.json").read_text())
    stopped = {each["trial"]: each["tasks"] for each in verdicts if not each["goes_on"]}
    assert not result.failures and set(stopped.values()) == {0, 2} and not result.comparison.unfinished
    finished = {path.parent: json.loads(path.read_text())["validation"] for path in out.glob("*/summary.json")}
    assert len(finished) == 12 - len(stopped) == len(result.comparison.rows)
    assert result.best.summary["validation"]["final_accuracy"] == max(
        each["final_accuracy"] for each in finished.values()
    )
    assert load_config(out / "best.yaml").method == distcl.load(result.best).config.method

    (next(iter(finished)) / "summary.json").unlink()
    again = distcl.resume(out, progress=False)
    assert again.best.path == result.best.path
    assert {path.parent for path in out.glob("*/summary.json")} == finished.keys()
