"""Takes a run to its task loop: checks that it can work, reads its data, and starts its workers."""

import logging
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress

from distcl.common.torch_settings import threads
from distcl.data.images import Images, decode_all
from distcl.data.inputs import Inputs
from distcl.data.scenarios import Scenario
from distcl.engine.driver import Driver
from distcl.engine.evaluation import Evaluator
from distcl.engine.reading import read_on_workers
from distcl.engine.recorder import Recorder, finish_run
from distcl.engine.setup import Setup, other_data, set_up
from distcl.errors import InputError
from distcl.methods.base import create_method
from distcl.runtime.connect import computes_here, inline_pool, open_pool
from distcl.runtime.pool import Pool
from distcl.settings import ClusterConfig
from distcl.settings.config import Config
from distcl.store.checkpoints import Checkpoints
from distcl.store.migrations import Summary, is_same_data
from distcl.store.run_folder import RunFolder
from distcl.store.serialisation import DamagedError
from distcl.store.state import Record, RunState

log = logging.getLogger(__name__)


def execute(config: Config, folder: RunFolder, address: str | None) -> Summary:
    """Takes the run in `folder` from its last checkpoint, if it has one, to its end."""
    started = time.monotonic()
    with threads(1):  # more would compete with local workers, and results would depend on the machine
        checkpoints = Checkpoints(folder)
        stored = folder.starting_state(checkpoints, config)
        if stored and stored.summary:
            return finish_run(checkpoints, config, stored, stored.summary, pictures={})
        setup = set_up(config, stored)
        _check_memory(config, setup, computes_here(config.cluster, address))

        with _reading(config, setup, folder, address) as (images, pool):
            scenario = setup.plan.scenario(images, setup.by_content)
            if stored and stored.has_read_data:
                if not is_same_data(stored.record.fingerprint, scenario.fingerprint):
                    raise other_data(config)
                log.info("resuming with %d of %d tasks done", len(stored.record.tasks), config.scenario.tasks)
            elif folder.has("summary.json"):
                _check_repair(config, folder, scenario)
            _remember_source(config, folder)

            state = _state_with_data(stored, setup, scenario)
            state = state.noting(seconds=state.record.seconds + time.monotonic() - started)
            recorder = Recorder(config, scenario, state, folder, checkpoints, pool)
            evaluator = Evaluator(scenario, config.scenario, state.inherited)
            driver = Driver(config, scenario, pool, recorder, evaluator)
            with recorder.recording():
                driver.run()
                figures = evaluator.figures(driver.method, recorder.state.history)
                if config.data.learn_held_out and any(scenario.held_out):
                    driver.learn_held_out(figures)
            figures |= evaluator.description(driver.method, recorder.state.history[-1])
            return recorder.finish(figures, driver.method.pictures())


def _check_memory(config: Config, setup: Setup, on_this_machine: bool) -> None:
    """Before the data is decoded, so its statistics are stand-ins, and the hold-outs are taken at their mean."""
    plan, shape = setup.plan, setup.frame.shape
    if setup.embedding_trunk:
        shape = (setup.embedding_trunk.features, 1, 1)
    else:
        plan.check_memory(setup.frame, config.method.sees_old_data, on_this_machine)
    method = create_method(config.method, Inputs.neutral(shape), inline_pool(ClusterConfig()), setup.model, tasks=[])
    images, new_classes = plan.learned_images(all_tasks=False), max(map(len, plan.groups))
    method.check_memory(len(plan.classes), images, on_this_machine, new_classes)


@contextmanager
def _reading(
    config: Config, setup: Setup, folder: RunFolder, address: str | None
) -> Iterator[tuple[list[Images], Pool]]:
    """A small data set is decoded before any worker starts, so that bad data is refused early."""
    plan, own_code = setup.plan, config.method.own_code()
    units = max(config.method.units(len(plan.classes)), setup.readers)
    if setup.embedding_trunk or not plan.fits_in_memory(setup.frame):
        with open_pool(config.cluster, units, address, own_code) as pool:
            yield read_on_workers(setup, pool, folder), pool
        return
    images = decode_all(plan.selections, setup.frame, setup.keep_colour)
    with open_pool(config.cluster, units, address, own_code) as pool:
        yield images, pool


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


def _remember_source(config: Config, folder: RunFolder) -> None:
    """So that the next `resume` finds data that has moved."""
    written = folder.config(trust_code=True)  # `config` has imported the same modules already
    if written.data != config.data:
        folder.write_config(written.model_copy(update={"data": config.data}))
