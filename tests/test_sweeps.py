import pytest

import distcl
from distcl.engine.sweeps import expand
from distcl.settings import registered_methods
from distcl.settings.config import load_config
from tests.helpers import cli


def test_a_pattern_sweeps_every_class_incremental_method_on_one_backbone():
    methods = [member.config.method for member in expand(["compare/*"], [])]
    assert {method.name for method in methods} == set(registered_methods()) - {"cleas", "kcema"}
    assert len({(method.backbone, *method.widths, method.latent) for method in methods}) == 1
    assert load_config("compare/evocl") == load_config("evocl-mnist")


def test_a_pattern_stays_in_its_folder():
    assert [member.name for member in expand(["*evocl-mnist"], [])] == ["evocl-mnist"]


@pytest.mark.parametrize(
    "grid", [["seed=1"], "seed=1", ["seed=1,1"], {"seed": 1, "data.source": "digits"}, {"seed": range(1, 2)}]
)
def test_ways_to_ask_for_one_run(grid):
    (member,) = expand(["fecam-digits", "fec*-digits"], grid)
    assert member.config == load_config("fecam-digits", ["seed=1"])


def test_a_label_has_what_differs_within_a_table():
    members = expand(["fecam-digits"], ["seed=0,1", "scenario.tasks=2,3", "method.widths=[64],[128,64]"])
    assert {each.label for each in members} == {f"fecam-digits method.widths={w}" for w in ("[64]", "[128,64]")}
    assert len({each.name for each in members}) == 8


def test_a_row_of_another_method_has_that_method_s_name():
    assert [each.label for each in expand(["joint-digits"], ["method.name=lwf"])] == ["lwf"]
    assert [each.label for each in expand(["joint-digits"], ["method.name=lwf,ewc"])] == ["lwf", "ewc"]


@pytest.mark.parametrize(
    ("configs", "grid", "message"),
    [
        ([], [], "needs a config"),
        (["f*-digit"], [], "no preset matches"),
        (["f*-digits"], ["method.power=0.5,1"], "fetril-digits: method.power: unknown key"),
        (["fecam-digits"], ["seed="], "seed has no value"),
        (["fecam-digits"], {"seed": range(10_001)}, "10,001 runs"),
    ],
)
def test_refusals_name_their_cause(configs, grid, message):
    with pytest.raises(distcl.InputError, match=message):
        expand(configs, grid)


def test_a_list_may_be_longer_than_a_file_s_name(tmp_path):
    done = cli("sweep", "fecam-digits", f"seed={','.join(map(str, range(200)))},x", "--out", tmp_path)
    assert done.returncode == 2 and "(got 'x')" in done.stderr
