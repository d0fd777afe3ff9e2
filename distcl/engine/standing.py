"""What an unfinished run has measured so far. It only reads, so the run may be going on."""

from contextlib import suppress

from distcl.engine.metrics import accuracy_figures
from distcl.store.checkpoints import Checkpoints
from distcl.store.migrations import Summary
from distcl.store.run_folder import RunFolder
from distcl.store.serialisation import DamagedError
from distcl.store.state import RunState

ATTEMPTS = 5
"""The run may replace its checkpoints while one is being read."""


def summary_so_far(folder: RunFolder) -> Summary | None:
    """The keys that a comparison needs, or None before the first task has ended."""
    state = _last_state(folder)
    if state is None or not state.results:
        return None
    config, tests = folder.described_config(), [result.test for result in state.history]
    return accuracy_figures(tests) | {
        "unfinished": True,
        "validation": accuracy_figures([result.validation for result in state.history]),
        "classes": state.record.classes[: state.record.tasks[-1][1]],
        "task_ids": config.scenario.task_ids,
        "inherited_tasks": len(state.inherited),
        "test_images": sum(total for tally in tests[-1] for _, total in tally or ()),
        "seconds": state.record.seconds,
        **dict.fromkeys(["data_hash", "parameters", "stored_bytes"]),
    }


def _last_state(folder: RunFolder) -> RunState | None:
    for _ in range(ATTEMPTS):
        with suppress(DamagedError):
            parts = Checkpoints(folder).load()
            return RunState.of(parts) if parts else None
    return None
