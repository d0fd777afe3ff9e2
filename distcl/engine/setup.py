"""What is settled before any image is decoded: the tasks, the pretrained trunk, and the model's input."""

import logging
from dataclasses import dataclass

from distcl.data.frame_choice import choose_frame, refuse_unsuited
from distcl.data.frames import Frame
from distcl.data.scenarios import Plan
from distcl.errors import InputError
from distcl.methods.state import TRUNK, trunk_in
from distcl.models.trunk import Trunk
from distcl.settings import TrunkConfig
from distcl.settings.config import Config
from distcl.store.state import RunState

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Setup:
    plan: Plan
    frame: Frame
    trunk: Trunk | None
    learns_from_features: bool
    by_content: bool
    """Whether images are held out by their content, or by their position."""
    keep_colour: bool
    """Whether to refuse a colour image that the frame would turn grey."""

    @property
    def embedding_trunk(self) -> Trunk | None:
        """The trunk whose features stand for the images."""
        return self.trunk if self.learns_from_features else None

    @property
    def model(self) -> dict[str, object]:
        """A method's state before its first task."""
        return {TRUNK: self.trunk} if self.trunk else {}


def set_up(config: Config, stored: RunState | None, given: object = None) -> Setup:
    """`stored`: the run's last checkpoint, or the state that an update starts from. `given`: data from Python."""
    log.info("reading %s", config.data.source)
    plan = Plan(config.data, config.scenario, config.seed, stored.record.past if stored else None, given)
    trunk = trunk_in(stored.model) if stored else None
    from_features = config.method.learns_from_features
    if stored and stored.has_read_data:
        if plan.classes != stored.record.classes:
            raise other_data(config)
        return Setup(plan, stored.record.frame, trunk, from_features, stored.record.by_content, keep_colour=False)

    if plan.revisited and config.scenario.kind in ("class", "task") and not config.method.revisits:
        raise InputError(f"{config.method.name} can only learn new classes, and already knows '{plan.revisited[0]}'")
    plan.check()
    config.method.check(len(plan.classes))
    frame = stored.record.frame if stored else None
    if not stored and isinstance(config.method, TrunkConfig) and config.method.pretrained:
        from distcl.models.pretrained import fetch

        trunk, frame = fetch(config.method, config.data)
    frame = choose_frame(config.data, plan.training_selections, frame)
    refuse_unsuited(frame, plan.held_out_selections)
    return Setup(plan, frame, trunk, from_features, not config.data.named, config.data.channels == "auto")


def other_data(config: Config) -> InputError:
    return InputError(f"{config.data.source} is not the data that this run began with")
