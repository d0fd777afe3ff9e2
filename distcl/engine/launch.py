"""Takes a run to its task loop: checks that it can work, reads its data, and starts its workers."""

import logging
import time
from contextlib import suppress

from distcl.common.torch_settings import threads, usual_modes
from distcl.data.decoded_cache import decode_once
from distcl.data.images import Images, decode_all
from distcl.data.inputs import Inputs
from distcl.data.scenarios import Plan, Scenario
from distcl.engine.demand import demand_of
from distcl.engine.driver import Driver
from distcl.engine.evaluation import Evaluator
from distcl.engine.reading import read_on_workers
from distcl.engine.recorder import Recorder, finish_run
from distcl.engine.setup import Setup, other_data, set_up
from distcl.errors import InputError
from distcl.methods.base import AnyMethod, create_method
from distcl.methods.shared.footprint import Scale
from distcl.reporting.trackers import Listener, tracking
from distcl.runtime.connect import Cluster, inline_pool
from distcl.runtime.pool import Pool
from distcl.settings import ClusterConfig
from distcl.settings.config import Config
from distcl.store.checkpoints import Checkpoints
from distcl.store.migrations import Summary, is_same_data
from distcl.store.run_folder import RunFolder
from distcl.store.serialisation import DamagedError
from distcl.store.state import Record, RunState

log = logging.getLogger(__name__)


def execute(
    config: Config, folder: RunFolder, cluster: Cluster, given: object, on_task_end: Listener | None
) -> Summary:
    """Takes the run in `folder` from its last checkpoint, if it has one, to its end. `given`: data from Python."""
    started = time.monotonic()
    with usual_modes(), threads(1):  # more would compete with local workers, and results would depend on the machine
        checkpoints = Checkpoints(folder)
        stored = folder.starting_state(checkpoints, config)
        if stored and stored.summary:
            return finish_run(checkpoints, config, stored, stored.summary, pictures={})
        setup = set_up(config, stored, given)
        config, pool, images = start_workers(config, setup, cluster)
        images = images or read_on_workers(setup, pool, folder, setup.plan.selections)
        scenario = setup.plan.scenario(images, setup.by_content)

        if stored and stored.has_read_data:
            if not is_same_data(stored.record.fingerprint, scenario.fingerprint):
                raise other_data(config)
            log.info("resuming with %d of %d tasks done", len(stored.record.tasks), scenario.task_count)
        elif folder.has("summary.json"):
            _check_repair(config, folder, scenario)
        _remember(config, folder, pool.backend.cpus)

        state = _state_with_data(stored, setup, scenario)
        state = state.noting(seconds=state.record.seconds + time.monotonic() - started)
        recorder = Recorder(config, scenario, state, folder, checkpoints, pool)
        with tracking(config, folder) as trackers:
            return _learn(config, scenario, recorder, pool, [trackers, *filter(None, [on_task_end])])


def start_workers(config: Config, setup: Setup, cluster: Cluster) -> tuple[Config, Pool, list[Images] | None]:
    """Also gives the config with its sizes for their device, and a small data set's images.

    Those are decoded, and the memory is checked, before any worker starts, so that a refusal comes early.
    """
    method, plan, computes_here = outline_of(config, setup), setup.plan, cluster.computes_here(config.cluster)
    if not setup.embedding_trunk:
        plan.check_memory(setup.frame, config.method.sees_old_data, computes_here)
    method.check(scale_of(plan), computes_here)

    is_small = not setup.embedding_trunk and plan.fits_in_memory(setup.frame)
    decode = decode_once if config.data.named else decode_all
    images = decode(plan.selections, setup.frame, setup.keep_colour) if is_small else None
    config = config.for_device(gpu=cluster.capacity(config.cluster).gpu_share(config.cluster) > 0)
    return config, cluster.pool(config.cluster, demand_of(config.method, setup, method.step_work)), images


def outline_of(config: Config, setup: Setup) -> AnyMethod:
    """The method as far as it can be known before any image is decoded: enough to say what it will need."""
    shape = (setup.embedding_trunk.features, 1, 1) if setup.embedding_trunk else setup.frame.shape
    pool = inline_pool(ClusterConfig(gpus_per_worker=0))
    return create_method(config.method, Inputs.neutral(shape), pool, setup.model, tasks=[])


def scale_of(plan: Plan) -> Scale:
    """The hold-outs are taken at their mean."""
    images, new_classes = plan.learned_images(all_tasks=False), max(map(len, plan.groups))
    return Scale(len(plan.classes), images, new_classes, images // new_classes)


def first_inputs(setup: Setup, scenario: Scenario) -> Inputs:
    if setup.trunk and not setup.learns_from_features:
        return setup.trunk.inputs(setup.frame.shape)
    return scenario.tasks[0].train.measure()


def _learn(config: Config, scenario: Scenario, recorder: Recorder, pool: Pool, listeners: list[Listener]) -> Summary:
    evaluator = Evaluator(scenario, config.scenario, recorder.state.inherited)
    driver = Driver(config, scenario, pool, recorder, evaluator, listeners)
    with recorder.recording():
        driver.run()
        figures = evaluator.figures(driver.method, recorder.state.history)
        if config.data.learn_held_out and any(scenario.held_out):
            driver.learn_held_out(figures)
    figures |= evaluator.description(driver.method, recorder.state.history[-1])
    return recorder.finish(figures, driver.method.pictures())


def _state_with_data(stored: RunState | None, setup: Setup, scenario: Scenario) -> RunState:
    of_the_data = {
        "classes": scenario.classes,
        "frame": setup.frame,
        "by_content": setup.by_content,
        "limits": scenario.limits,
        "fingerprint": scenario.fingerprint.of_digests,
    }
    if stored:
        return stored.noting(**of_the_data)
    return RunState(Record.model_validate(of_the_data | {"inputs": first_inputs(setup, scenario)}), setup.model)


def _check_repair(config: Config, folder: RunFolder, scenario: Scenario) -> None:
    """A finished run that has lost its checkpoints is learned again only from the data that its summary describes."""
    with suppress(DamagedError):
        summary = folder.summary()
        if (summary["classes"], summary["data_hash"]) != (scenario.classes, scenario.data_hash):
            raise InputError(
                f"{folder.location} cannot be repaired: {config.data.source} is not the data that this run began with, "
                "or an earlier release read it in another way. Start a new run"
            )


def _remember(config: Config, folder: RunFolder, threads: int) -> None:
    """So that the next `resume` finds data that has moved, and computes with the same sizes and threads."""
    written = folder.config(trust_code=True)  # `config` has imported the same modules already
    cluster = written.cluster.model_copy(update={"cpus_per_worker": threads})
    settled = written.model_copy(update={"data": config.data, "method": config.method, "cluster": cluster})
    if settled != written:
        folder.write_config(settled)
