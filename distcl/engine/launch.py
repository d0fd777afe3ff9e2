"""Takes a run to its task loop: checks that it can work, reads its data, and starts its workers."""

import logging
import time
from contextlib import suppress

from distcl.common.torch_settings import threads, usual_modes
from distcl.data.decoded_cache import decode_once
from distcl.data.images import decode_all
from distcl.data.inputs import Inputs
from distcl.data.scenarios import Scenario
from distcl.engine.demand import demand_of
from distcl.engine.driver import Driver
from distcl.engine.evaluation import Evaluator
from distcl.engine.reading import read_on_workers
from distcl.engine.recorder import Recorder, finish_run
from distcl.engine.setup import Setup, other_data, set_up
from distcl.errors import InputError
from distcl.methods.base import AnyMethod, create_method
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


def execute(config: Config, folder: RunFolder, cluster: Cluster) -> Summary:
    """Takes the run in `folder` from its last checkpoint, if it has one, to its end."""
    started = time.monotonic()
    with usual_modes(), threads(1):  # more would compete with local workers, and results would depend on the machine
        checkpoints = Checkpoints(folder)
        stored = folder.starting_state(checkpoints, config)
        if stored and stored.summary:
            return finish_run(checkpoints, config, stored, stored.summary, pictures={})
        setup = set_up(config, stored)
        method = _stand_in(config, setup)
        _check_memory(method, setup, cluster.computes_here(config.cluster))

        # A small data set is decoded before any worker starts, so that bad data is refused early.
        is_small = not setup.embedding_trunk and setup.plan.fits_in_memory(setup.frame)
        decode = decode_once if config.data.named else decode_all
        images = decode(setup.plan.selections, setup.frame, setup.keep_colour) if is_small else None
        on_gpus = cluster.capacity(config.cluster).gpu_share(config.cluster) > 0
        config = config.for_device(on_gpus)
        pool = cluster.pool(config.cluster, demand_of(config.method, setup, method.step_work))
        scenario = setup.plan.scenario(images or read_on_workers(setup, pool, folder), setup.by_content)

        if stored and stored.has_read_data:
            if not is_same_data(stored.record.fingerprint, scenario.fingerprint):
                raise other_data(config)
            log.info("resuming with %d of %d tasks done", len(stored.record.tasks), config.scenario.tasks)
        elif folder.has("summary.json"):
            _check_repair(config, folder, scenario)
        _remember(config, folder, pool.backend.cpus)

        state = _state_with_data(stored, setup, scenario)
        state = state.noting(seconds=state.record.seconds + time.monotonic() - started)
        return _learn(config, scenario, Recorder(config, scenario, state, folder, checkpoints, pool), pool)


def _learn(config: Config, scenario: Scenario, recorder: Recorder, pool: Pool) -> Summary:
    evaluator = Evaluator(scenario, config.scenario, recorder.state.inherited)
    driver = Driver(config, scenario, pool, recorder, evaluator)
    with recorder.recording():
        driver.run()
        figures = evaluator.figures(driver.method, recorder.state.history)
        if config.data.learn_held_out and any(scenario.held_out):
            driver.learn_held_out(figures)
    figures |= evaluator.description(driver.method, recorder.state.history[-1])
    return recorder.finish(figures, driver.method.pictures())


def _stand_in(config: Config, setup: Setup) -> AnyMethod:
    """The method as far as it can be known before any image is decoded: enough to say what it will need."""
    shape = (setup.embedding_trunk.features, 1, 1) if setup.embedding_trunk else setup.frame.shape
    pool = inline_pool(ClusterConfig(gpus_per_worker=0))
    return create_method(config.method, Inputs.neutral(shape), pool, setup.model, tasks=[])


def _check_memory(method: AnyMethod, setup: Setup, on_this_machine: bool) -> None:
    """The hold-outs are taken at their mean."""
    plan = setup.plan
    if not setup.embedding_trunk:
        plan.check_memory(setup.frame, method.config.sees_old_data, on_this_machine)
    images, new_classes = plan.learned_images(all_tasks=False), max(map(len, plan.groups))
    method.check_memory(len(plan.classes), images, on_this_machine, new_classes)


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
    if setup.trunk and not setup.learns_from_features:
        inputs = setup.trunk.inputs(setup.frame.shape)
    else:
        inputs = scenario.tasks[0].train.measure()
    return RunState(Record.model_validate(of_the_data | {"inputs": inputs}), setup.model)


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
