"""Writes checkpoints on a thread of its own, so that the workers never wait for a disk or an object store."""

from concurrent.futures import Future, ThreadPoolExecutor

from distcl.store.checkpoints import Checkpoints
from distcl.store.migrations import Parts


class CheckpointWriter:
    """The parts never change, so they need no copy and no lock."""

    def __init__(self, checkpoints: Checkpoints) -> None:
        self.checkpoints = checkpoints
        self._thread = ThreadPoolExecutor(1, "checkpoints")
        self._writes: list[Future[None]] = []

    def start(self, parts: Parts) -> None:
        """It takes the place of a checkpoint that is still waiting its turn, and raises an earlier one's failure."""
        self._writes = [write for write in self._writes if not write.cancel()]
        while self._writes and self._writes[0].done():
            self._writes.pop(0).result()
        self._writes.append(self._thread.submit(self.checkpoints.save, parts))

    def wait(self) -> None:
        while self._writes:
            self._writes.pop(0).result()

    def close(self) -> None:
        """Nothing is written afterwards, when the folder's lock may be another's."""
        self._thread.shutdown()
