"""A run's folder."""

import itertools
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any, NamedTuple

from distcl.errors import InputError
from distcl.settings import READING_KEYS
from distcl.settings.config import Config, refuse_code, resolve_config
from distcl.settings.parsing import Overrides, flatten, parse_config
from distcl.store.checkpoints import Checkpoints
from distcl.store.disk import PARTIAL
from distcl.store.folder import Folder
from distcl.store.migrations import upgrade_config
from distcl.store.serialisation import DamagedError
from distcl.store.state import MODEL, RunState
from distcl.store.summary import read_summary

FINDING_KEYS = ("source", *READING_KEYS)
TRACKER_ID = "tracker-id"
"""A file with the name by which MLflow and W&B know the run."""


class Origin(NamedTuple):
    """The run that an update builds on."""

    location: str
    model_hash: str


class RunFolder(Folder):
    """`config.yaml` marks a run as begun, and `summary.json` as finished."""

    lock_name, cache_name = "checkpoints/lock", "cache"

    @classmethod
    def unused(cls, name: str, config: Config) -> "RunFolder":
        """`runs/NAME`, or else `runs/NAME-2` and so on; or the one in which this config has left features."""
        paths = (Path("runs", name if number == 1 else f"{name}-{number}") for number in itertools.count(1))
        return next(each for each in map(cls, paths) if not each.has("") or each._left_features(config))

    def config(self, overrides: Overrides = (), *, trust_code: bool) -> Config:
        """It imports the user's own modules that the run names, if they are trusted."""
        tree = self._config_tree()
        if not trust_code and self.has("config.yaml"):
            refuse_code(self._written_config())
        return resolve_config(tree, overrides, "import" if trust_code else "refuse")

    def described_config(self) -> Config:
        """For reading alone: it imports nothing."""
        return resolve_config(self._config_tree(), code="skip")

    def refuse_edits(self, config: Config, trust_code: bool) -> None:
        """Someone who has edited `config.yaml` expects a change that cannot be made."""
        if not self.has("config.yaml"):
            return
        edited = _learning_keys(resolve_config(self._written_config(), code="import" if trust_code else "refuse"))
        settled = [_learning_keys(each) for each in _forms(config)]
        for key, value in _learning_keys(config).items():
            if edited.get(key) not in [each[key] for each in settled]:
                raise InputError(f"{self.child('config.yaml')} was edited: set {key} back to {value}, as the run began")

    def summary(self) -> dict[str, Any]:
        if not self.has("summary.json"):
            self._written_config()  # it may be no run at all
            raise InputError(f"{self.location} is not finished: `distcl resume` continues it")
        return read_summary(self)

    def final(self) -> tuple[RunState, Origin]:
        """A finished run's last checkpoint. An earlier one never stands in for it."""
        summary, checkpoints = self.summary(), Checkpoints(self)
        remedy = "`distcl resume` learns it again, if the data is still there"
        if summary.get("edited"):
            remedy = "edit the earlier run again"
        try:
            parts = checkpoints.load()
            state = RunState.of(parts) if parts else None
        except DamagedError as error:
            raise DamagedError(f"{error}; {remedy}") from None
        model_hash = checkpoints.hash_of(MODEL)
        if (
            state is None
            or len(state.record.tasks) != len(summary["accuracy_matrix"])
            or state.record.classes != summary["classes"]
            or summary["model_hash"] not in (model_hash, None)
        ):
            raise DamagedError(f"the final model of {self.location} is missing or damaged; {remedy}")
        return state, Origin(self.address, model_hash)

    def starting_state(self, checkpoints: Checkpoints, config: Config) -> RunState | None:
        """The last whole checkpoint; else, for an update, the run that it builds on; else nothing."""
        try:
            if parts := checkpoints.load():
                return RunState.of(parts)
        except DamagedError:
            if not (self.has("update.json") or self.has("summary.json")):
                raise
        if origin := self.origin():
            state = self._inherit(origin)
            checkpoints.save(state.parts(config))
            return state
        summary = self.summary() if self.has("summary.json") else {}
        if summary.get("edited") or summary.get("inherited_tasks"):
            verb = "edit" if summary.get("edited") else "update"
            raise DamagedError(f"{self.location} has lost what it inherited, and cannot be repaired: {verb} again")
        return None

    def is_finished(self) -> bool:
        """And whole."""
        if not self.has("summary.json"):
            return False
        try:
            self.final()
        except DamagedError:
            return False
        return True

    def origin(self) -> Origin | None:
        if not self.has("update.json"):
            return None
        try:
            return Origin(**self.read_json("update.json"))
        except TypeError:
            raise DamagedError(f"{self.child('update.json')} is damaged") from None

    @contextmanager
    def creating(self, config: Config, origin: Origin | None = None, state: RunState | None = None) -> Iterator[None]:
        """Starts a run here, maybe with a `state`. Bad input leaves nothing behind, unless there is work to keep."""
        self._refuse_contents(config)
        existed = self.has("")
        self.make("checkpoints")
        cleared = False
        try:
            with self.locked():
                self._refuse_contents(config)  # another run may have come and gone meanwhile
                Checkpoints(self).prune()
                if origin:
                    self.write_json("update.json", origin._asdict())
                else:
                    self.delete("update.json")
                if state:  # first, or `resume` might take the config for a run that has yet to learn
                    Checkpoints(self).save(state.parts(config))
                self.write_config(config)
                try:
                    yield
                except InputError:
                    if not self._has_learned() and not self.list(self.cache_name):
                        Checkpoints(self).prune()
                        for name in (
                            self.cache_name,
                            "log.txt",
                            "config.yaml",
                            "update.json",
                            "tensorboard",
                            TRACKER_ID,
                        ):
                            self.delete(name)
                        cleared = True
                    raise
        finally:
            if cleared:
                self.delete("checkpoints" if existed else "")

    def refuse_inside(self, source: "RunFolder") -> None:
        if f"{self.root}/".startswith(f"{source.root}/") and self.root != source.root:
            raise InputError(f"--out {self.location} is inside {source.location}, which never changes")

    def write_config(self, config: Config) -> None:
        self.write("config.yaml", config.to_yaml().encode())

    def _inherit(self, origin: Origin) -> RunState:
        source = RunFolder(origin.location)
        try:
            state, found = source.final()
        except InputError as error:
            raise InputError(f"{self.location} needs the run that it updates: {error}") from None
        if found.model_hash != origin.model_hash:
            raise InputError(f"{origin.location} is no longer the run that {self.location} updates")
        return state.for_update(source.summary()["data_hash"] or source.described_config().data.source)

    def _written_config(self) -> dict[str, Any]:
        if not self.has("config.yaml") or not (self.has("checkpoints") or self.has("summary.json")):
            reason = "it lacks config.yaml or checkpoints/" if self.has("") else "it does not exist"
            raise InputError(f"{self.location} is not a run folder: {reason}")
        return upgrade_config(parse_config(self.read("config.yaml"), self.child("config.yaml")))

    def _config_tree(self) -> dict[str, Any]:
        """The checkpoint's. `config.yaml` can be edited, so it only says how to find the data, and what works on it."""
        stored = None
        with suppress(DamagedError):
            stored = Checkpoints(self).config()
        if stored is not None and not self.has("config.yaml"):
            return stored
        written = self._written_config()
        if stored is None or stored == written:
            return written
        keys = dict(flatten(written))
        finding = {key: keys[f"data.{key}"] for key in FINDING_KEYS if f"data.{key}" in keys}
        return stored | {"data": stored["data"] | finding, "cluster": written.get("cluster")}

    def _has_learned(self) -> bool:
        try:
            parts = Checkpoints(self).load()
            return self.has("summary.json") or bool(parts and RunState.of(parts).has_read_data)
        except DamagedError:
            return True

    def _can_start_again(self, config: Config) -> bool:
        """Whether this same config stopped here before it had learned anything."""
        if self.has("summary.json"):
            return False
        with suppress(InputError):
            now = [parse_config(each.to_yaml().encode(), "the config") | {"cluster": None} for each in _forms(config)]
            return self._written_config() | {"cluster": None} in now and not self._has_learned()
        return False

    def _left_features(self, config: Config) -> bool:
        with suppress(InputError):
            if self.has(self.cache_name) and self._can_start_again(config):
                with self.locked():
                    return True
        return False

    def _refuse_contents(self, config: Config) -> None:
        if self.has("config.yaml") and self.has("checkpoints"):
            if self._can_start_again(config):
                return
            raise InputError(f"{self.location} already holds a run: choose another --out, or use `distcl resume`")
        if Path(self.root).is_file() and not self.remote:
            raise InputError(f"{self.location} is a file, not a folder")
        # A run that was killed as it started leaves only these.
        leftovers = {"checkpoints", "update.json", f"update.json{PARTIAL}", f"config.yaml{PARTIAL}"}
        names, checkpoints = set(self.list("")), set(self.list("checkpoints")) - {"lock", f"lock{PARTIAL}"}
        if names - leftovers or (names and "checkpoints" not in names) or checkpoints:
            raise InputError(f"{self.location} is not empty: choose another --out")


def _forms(config: Config) -> list[Config]:
    """As it was given, and as it is stored once the device has settled its `auto` sizes."""
    return [config, config.for_device(gpu=False), config.for_device(gpu=True)]


def _learning_keys(config: Config) -> dict[str, Any]:
    return dict(flatten(config.model_dump(exclude={"cluster": True, "data": set(FINDING_KEYS)})))
