"""What every registered method must do."""

import numpy as np
import pytest

import distcl
from distcl import testing
from distcl.data.scenarios import Plan
from distcl.engine import driver
from distcl.runtime.capacity import Allotment
from distcl.runtime.connect import Cluster
from distcl.runtime.pool import Pool
from distcl.runtime.ray_backend import ActorBackend
from distcl.settings import ClusterConfig, MethodConfig, registered_methods
from distcl.settings.config import presets
from distcl.store.checkpoints import Checkpoints
from distcl.store.run_folder import RunFolder
from distcl.store.serialisation import encode
from tests.helpers import digits, log_of, run, tiny, weights

every_method = pytest.mark.parametrize("method", registered_methods())


class Stop(Exception):
    pass


@pytest.fixture(scope="module")
def actors(local_ray):
    """Real actors, started once: an import of torch takes longer than a tiny run."""
    backend = ActorBackend(Allotment(2, 1, 0), ClusterConfig())
    backend.start()
    yield backend
    backend.close()


@pytest.fixture
def on_actors(actors, monkeypatch):
    def pool(*_):
        while len(actors.workers) < 2:
            actors.receive()
        return Pool(actors)

    monkeypatch.setattr(Cluster, "pool", pool)
    return actors


@every_method
def test_two_workers_give_the_same_weights_as_none(method, data, reference, on_actors, tmp_path):
    ours = run(tiny(method, data), tmp_path)
    assert weights(ours) == weights(reference(method))
    assert ours.summary["accuracy_matrix"] == reference(method).summary["accuracy_matrix"]


@every_method
def test_one_worker_gives_the_same_weights(method, data, reference, on_actors, tmp_path, monkeypatch):
    monkeypatch.setattr(Cluster, "pool", lambda *_: Pool(on_actors))
    monkeypatch.setattr(on_actors, "workers", on_actors.workers[:1])
    assert weights(run(tiny(method, data), tmp_path)) == weights(reference(method))


@every_method
def test_a_killed_worker_changes_nothing(method, data, reference, on_actors, local_ray, tmp_path, monkeypatch):
    send, sent = on_actors.send, []

    def send_and_kill(requests, together):
        for worker in requests:
            sent.append(worker)
            if len(sent) == 6:
                local_ray.kill(on_actors.actors[worker])
                local_ray.wait([on_actors.actors[worker].pulse.remote()])
        send(requests, together)

    monkeypatch.setattr(on_actors, "send", send_and_kill)
    assert weights(run(tiny(method, data), tmp_path, "cluster.checkpoint_seconds=0")) == weights(reference(method))
    assert "lost worker" in log_of(tmp_path)


@every_method
@pytest.mark.usefixtures("every_checkpoint")
def test_a_run_stopped_again_and_again_resumes_to_the_same_result(method, data, reference, tmp_path, monkeypatch):
    save, saves, stops = Checkpoints.save, [], 0

    def save_and_stop(self, parts):
        save(self, parts)
        saves.append(1)
        if len(saves) in (2, 7, 13, 19, 24, 30, 41, 57, 77):
            raise Stop

    monkeypatch.setattr(Checkpoints, "save", save_and_stop)
    with pytest.raises(Stop):
        run(tiny(method, data), tmp_path, "cluster.checkpoint_seconds=0")
    while not (tmp_path / "summary.json").exists():
        try:
            distcl.resume(tmp_path, progress=False)
        except Stop:
            stops += 1
    assert stops and weights(tmp_path) == weights(reference(method))
    assert (tmp_path / "metrics.parquet").read_bytes() == open(f"{reference(method).path}/metrics.parquet", "rb").read()  # noqa: PTH123, SIM115


@every_method
def test_later_data_leaves_the_earlier_model_unchanged(method, data, tmp_path, monkeypatch):
    learn, read, models = driver.Driver.learn, Plan.scenario, []

    def learn_and_note(self, task, work):
        learn(self, task, work)
        models.append({name: encode(tree) for name, tree in self.method.state.items()})

    def read_and_spoil(self, *arguments):
        found = read(self, *arguments)
        for split in (found.tasks[-1].train, *found.test, *found.validation):
            split.images[:] = 255 - split.images
        return found

    monkeypatch.setattr(driver.Driver, "learn", learn_and_note)
    run(tiny(method, data), tmp_path / "a")
    monkeypatch.setattr(Plan, "scenario", read_and_spoil)
    run(tiny(method, data), tmp_path / "b")
    assert models[:2] == models[3:5]
    assert models[2] != models[5]


@every_method
def test_the_checks_that_users_get(method, tmp_path):
    """The tests above are sterner forms of the other ones."""
    suite = testing.Suite({"method": tiny(method, "")["method"]}, (), tmp_path)
    testing.an_update_equals_a_task_of_the_first_run(suite)
    testing.the_stored_model_answers_as_the_run_did(suite)
    testing.odd_classes_give_finite_results(suite)
    if method in ("seed", "evocl"):
        assert RunFolder(tmp_path / "odd").summary()["accuracy_matrix"][-1][-1] == 1


def test_an_update_only_reads_the_earlier_run_and_needs_none_of_its_data(reference, tmp_path):
    images, labels = digits()
    np.savez(tmp_path / "old.npz", x=images[labels < 4], y=labels[labels < 4])
    np.savez(tmp_path / "new.npz", x=images[labels >= 4], y=labels[labels >= 4])
    # Row numbers differ between the files, and the split must not depend on them.
    first = run(tiny("esgr", tmp_path / "old.npz"), tmp_path / "a", "scenario.tasks=2")
    (tmp_path / "old.npz").unlink()
    before = {path: path.read_bytes() for path in (tmp_path / "a").rglob("*") if path.is_file()}

    second = distcl.update(first, tmp_path / "new.npz", out=tmp_path / "b", progress=False)
    assert before == {path: path.read_bytes() for path in (tmp_path / "a").rglob("*") if path.is_file()}
    (tmp_path / "a").rename(tmp_path / "gone")
    assert weights(second) == weights(reference("esgr"))
    assert second.summary["accuracy_matrix"][-1] == [None, None, reference("esgr").summary["accuracy_matrix"][-1][-1]]
    assert second.summary["final_accuracy"] is None


class Careless(distcl.Method[MethodConfig]):
    """It draws without a key, its scores depend on the batch, and it divides by a class's deviation."""

    def learn(self, task, work):
        spreads = [task.train.of_class(label).images.std(0).max() for label in task.classes]
        self.state["spreads"] = np.append(self.state.get("spreads", []), spreads)
        self.state["noise"] = np.random.default_rng().random(1)

    def scores(self, images, task):
        return np.cos(len(images) * np.arange(1, len(self.state["spreads"]) + 1)) / self.state["spreads"] + np.zeros(
            (len(images), 1)
        )


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("check", testing.CHECKS[:-1], ids=lambda check: check.__name__)
def test_each_check_can_fail(check, tmp_path):
    with pytest.raises(AssertionError):
        check(testing.Suite({"method": {"name": Careless}}, (), tmp_path))


def test_a_check_that_raises_is_named_and_the_others_go_on(monkeypatch, capsys):
    def it_raises(suite):
        raise KeyError("means")

    monkeypatch.setattr(testing, "CHECKS", [it_raises, repr])
    with pytest.raises(AssertionError, match=r"(?s)it raises: .*in it_raises.*KeyError: 'means'"):
        distcl.check_method(Careless)
    assert capsys.readouterr().out.splitlines() == ["FAILED  it raises", "passed  repr"]


@every_method
def test_a_name_alone_is_a_config_and_there_is_a_digits_preset(method):
    assert distcl.settings.config.load_config({"method": {"name": method}}).data.source == "digits"
    assert distcl.settings.config.load_config(presets()[f"{method}-digits"]).method.name == method
