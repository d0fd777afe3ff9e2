"""What every registered method must do."""

import json

import numpy as np
import pytest

import distcl
from distcl.data.scenarios import Plan
from distcl.engine import driver
from distcl.runtime.capacity import Allotment
from distcl.runtime.connect import Cluster
from distcl.runtime.pool import Pool
from distcl.runtime.ray_backend import ActorBackend
from distcl.settings import ClusterConfig, registered_methods
from distcl.settings.config import presets
from distcl.store.checkpoints import Checkpoints
from distcl.store.serialisation import encode
from tests.helpers import digits, log_of, run, scenario, tiny, weights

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


@pytest.mark.parametrize("method", [name for name in registered_methods() if name not in ("joint", "kcema")])
def test_an_update_equals_learning_the_task_in_the_first_run(method, reference, tmp_path):
    images, labels = digits()
    np.savez(tmp_path / "old.npz", x=images[labels < 4], y=labels[labels < 4])
    np.savez(tmp_path / "new.npz", x=images[labels >= 4], y=labels[labels >= 4])
    # Row numbers differ between the files, and the split must not depend on them.
    first = run(tiny(method, tmp_path / "old.npz"), tmp_path / "a", "scenario.tasks=2")
    (tmp_path / "old.npz").unlink()
    before = {path: path.read_bytes() for path in (tmp_path / "a").rglob("*") if path.is_file()}

    second = distcl.update(first, tmp_path / "new.npz", out=tmp_path / "b", progress=False)
    assert before == {path: path.read_bytes() for path in (tmp_path / "a").rglob("*") if path.is_file()}
    (tmp_path / "a").rename(tmp_path / "gone")
    assert weights(second) == weights(reference(method))
    assert second.summary["accuracy_matrix"][-1] == [None, None, reference(method).summary["accuracy_matrix"][-1][-1]]
    assert second.summary["final_accuracy"] is None


@every_method
def test_odd_classes_give_finite_results(method, tmp_path):
    """Classes of 1, 5 and identical images, tasks of one class, and 17 images in batches of 16."""
    images, labels = digits()
    train = [images[labels == 0][:16], images[labels == 1][:1], images[labels == 2][:5], images[labels == 3][[0] * 9]]
    y = np.repeat(range(4), [len(each) for each in train])
    np.savez(tmp_path / "odd.npz", x_train=np.concatenate(train), y_train=y, x_test=np.concatenate(train), y_test=y)
    result = run(tiny(method, tmp_path / "odd.npz"), tmp_path / "run", "data.validation=0")
    task = 0 if result.summary["task_ids"] else None
    assert all(0 < each.confidence <= 1 for each in distcl.load(result).predict(images, task))
    assert json.dumps(result.summary, allow_nan=False)
    if method in ("seed", "evocl"):
        assert result.summary["accuracy_matrix"][-1][-1] == 1


@every_method
def test_the_stored_model_answers_as_the_run_did(method, data, reference):
    result = reference(method)
    model, config = distcl.load(result), distcl.settings.config.load_config(tiny(method, data))
    confusion = np.zeros((6, 6), int)
    for task, split in enumerate(scenario(data, 3, config.scenario.kind).test):
        predictions = model.predict(split.images[:, 0], task if config.scenario.task_ids else None)
        np.add.at(confusion, (split.labels, [model.classes.index(each.label) for each in predictions]), 1)
    assert confusion.sum() > 20 and confusion.tolist() == result.summary["confusion_matrix"]


@every_method
def test_a_name_alone_is_a_config_and_there_is_a_digits_preset(method):
    assert distcl.settings.config.load_config({"method": {"name": method}}).data.source == "digits"
    assert distcl.settings.config.load_config(presets()[f"{method}-digits"]).method.name == method
