"""A run's folder."""

import itertools
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from distcl.config import Config, Overrides, config_from_yaml
from distcl.errors import InputError
from distcl.store.files import Folder


class RunFolder(Folder):
    lock_name = "checkpoints/lock"

    @classmethod
    def unused(cls, name: str) -> "RunFolder":
        """`runs/NAME`, or else `runs/NAME-2` and so on."""
        paths = (Path("runs", name if number == 1 else f"{name}-{number}") for number in itertools.count(1))
        return cls(next(path for path in paths if not path.exists()))

    def config(self, overrides: Overrides = ()) -> Config:
        if not self.has("config.yaml") or not self.has("checkpoints"):
            reason = "it lacks config.yaml or checkpoints/" if self.has("") else "it does not exist"
            raise InputError(f"{self.location} is not a run folder: {reason}")
        return config_from_yaml(self.read("config.yaml"), self.child("config.yaml"), overrides)

    def summary(self) -> dict[str, Any]:
        if not self.has("summary.json"):
            self.config()  # it may be no run at all
            raise InputError(f"{self.location} is not finished: `distcl resume` continues it")
        return self.read_json("summary.json")

    @contextmanager
    def creating(self, config: Config, inherit: Callable[[], None] = lambda: None) -> Iterator[None]:
        """Starts a run here, after `inherit` has filled in what it takes from another.

        Bad input that is found before the run's own first checkpoint leaves nothing behind.
        """
        self._refuse_contents()
        existed = self.has("")
        self.make("checkpoints")
        inherited = None
        try:
            with self.locked():
                self._refuse_contents()  # another run may have come and gone meanwhile
                inherited = self.list("checkpoints")
                inherit()
                inherited = self.list("checkpoints")
                self.write("config.yaml", config.to_yaml().encode())
                yield
        except InputError:
            if self.has("") and inherited is not None and {*self.list("checkpoints")} <= {*inherited}:
                for name in self.list("") if existed else [""]:
                    self.delete(name)
            raise

    def _refuse_contents(self) -> None:
        if self.has("config.yaml") and self.has("checkpoints"):
            raise InputError(f"{self.location} already holds a run: choose another --out, or use `distcl resume`")
        if Path(self.root).is_file() and not self.remote:
            raise InputError(f"{self.location} is a file, not a folder")
        # A run killed as it started leaves only these.
        if {*self.list(""), *self.list("checkpoints")} - {"checkpoints", "lock", "config.yaml.partial"}:
            raise InputError(f"{self.location} is not empty: choose another --out")
