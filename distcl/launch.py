"""Takes a run to its task loop: checks that it can work, reads its data, and starts its workers."""

import logging
import math
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from typing import Any

from distcl.arrays import Tree
from distcl.config import Config
from distcl.data.frame_choice import choose_frame, refuse_unsuited
from distcl.data.frames import Frame
from distcl.data.images import Images, decode_all
from distcl.data.scenarios import Plan, Scenario
from distcl.data.split import Inputs, Shape
from distcl.driver import Driver
from distcl.embedding import embed
from distcl.errors import InputError
from distcl.methods.base import TRUNK, create_method
from distcl.runtime.connect import computes_here, inline_pool, open_pool
from distcl.runtime.inline import threads
from distcl.runtime.pool import Pool
from distcl.settings import ClusterConfig, TrunkConfig
from distcl.state import Record, State, starting_state
from distcl.store.checkpoints import Checkpoints, DamagedError
from distcl.store.folder import RunFolder

log = logging.getLogger(__name__)

IMAGES_A_WORKER = 64
"""So many are worth another worker, to compute their features."""


def execute(config: Config, folder: RunFolder, address: str | None) -> dict[str, Any]:
    """Takes the run in `folder` from its last checkpoint, if it has one, to its end."""
    started = time.monotonic()
    with threads(1):  # more would compete with local workers, and results would depend on the machine
        checkpoints = Checkpoints(folder)
        stored = starting_state(folder, checkpoints, config)
        resumed = stored if stored and stored.record.fingerprint else None
        log.info("reading %s", config.data.source)
        plan = Plan(config.data, config.scenario, config.seed, stored.record.past if stored else None)
        if resumed is None:
            _check(config, plan)
        elif plan.classes != resumed.record.classes:
            raise _other_data(config)

        model, frame = (stored.model, stored.record.frame) if stored else _fetch_trunk(config)
        if resumed is None:
            frame = choose_frame(config.data, plan.training_selections, frame)
            refuse_unsuited(frame, plan.held_out_selections)
        assert frame is not None
        by_content = resumed.record.by_content if resumed else not config.data.named
        keep_colour = config.data.channels == "auto" and resumed is None
        with _reading(config, plan, frame, model.get(TRUNK), keep_colour, folder, address) as (images, pool):
            scenario = plan.scenario(images, by_content)
            if resumed and not resumed.record.began_with(scenario.fingerprint):
                raise _other_data(config)
            if not resumed and folder.has("summary.json"):
                _check_repair(config, folder, scenario)
            _remember_source(config, folder)
            if resumed:
                log.info("resuming with %d of %d tasks done", len(resumed.record.tasks), config.scenario.tasks)
            state = stored or _blank_state(model, frame, scenario)
            state = state.noting(
                classes=scenario.classes,
                frame=frame,
                by_content=by_content,
                limits=scenario.limits,
                fingerprint=scenario.fingerprint,
                seconds=state.record.seconds + time.monotonic() - started,
            )
            return Driver(config, scenario, state, folder, checkpoints, pool).run()


def _check(config: Config, plan: Plan) -> None:
    if plan.revisited and not (plan.same_classes or config.method.revisits):
        raise InputError(f"{config.method.name} can only learn new classes, and already knows '{plan.revisited[0]}'")
    plan.check()
    config.method.check(len(plan.classes))


def _fetch_trunk(config: Config) -> tuple[dict[str, Tree], Frame | None]:
    """The model's first entry and its frame, if the method has a pretrained trunk."""
    if not (isinstance(config.method, TrunkConfig) and config.method.pretrained):
        return {}, None
    from distcl.models.pretrained import fetch

    trunk, frame = fetch(config.method, config.data)
    return {TRUNK: trunk}, frame


@contextmanager
def _reading(
    config: Config, plan: Plan, frame: Frame, trunk: Tree, keep_colour: bool, folder: RunFolder, address: str | None
) -> Iterator[tuple[list[Images], Pool]]:
    """Pixels are decoded before any worker starts, so that bad data is refused early. Features need the workers."""
    units, own_code = config.method.units(len(plan.classes)), config.method.own_code()
    if trunk is None:
        plan.check_memory(frame)
        _check_method_s_memory(config, plan, frame.shape, address)
        images = decode_all(plan.selections, frame, keep_colour)
        with open_pool(config.cluster, units, address, own_code) as pool:
            yield images, pool
        return
    _check_method_s_memory(config, plan, (trunk["features"], 1, 1), address)
    units = max(units, sum(len(each.rows) for each in plan.selections) // IMAGES_A_WORKER)
    with open_pool(config.cluster, units, address, own_code) as pool:
        yield embed(plan.selections, frame, trunk, pool, folder), pool


def _check_method_s_memory(config: Config, plan: Plan, shape: Shape, address: str | None) -> None:
    """Before the data is decoded, so its statistics are stand-ins, and the hold-outs are taken at their mean."""
    channels = shape[0]
    method = create_method(
        config.method, Inputs(shape, (0.0,) * channels, (1.0,) * channels), inline_pool(ClusterConfig())
    )
    shares = plan.shares
    images = max(sum(len(each.rows) for each in task) for task in plan.training_selections)
    learned = math.ceil(images * (1 - shares.test) * (1 - shares.validation))
    new_classes = max(map(len, plan.groups))
    method.check_memory(len(plan.classes), learned, computes_here(config.cluster, address), new_classes)


def _blank_state(model: dict[str, Tree], frame: Frame, scenario: Scenario) -> State:
    inputs = Inputs.measure(scenario.tasks[0].train.images)
    record = Record(
        classes=[], tasks=[], frame=frame, inputs=inputs, past=None, by_content=False, limits=[], fingerprint=None
    )
    return State(record, model)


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


def _other_data(config: Config) -> InputError:
    return InputError(f"{config.data.source} is not the data that this run began with")
