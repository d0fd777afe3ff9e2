"""The `distcl` command for one run of a sweep. It ends with the sweep, even one that is killed."""

import os
import threading

from distcl.cli import main


def _exit_with_the_sweep() -> None:
    os.read(0, 1)  # the sweep holds the other end of this pipe, and never writes to it
    os._exit(1)


if __name__ == "__main__":
    threading.Thread(target=_exit_with_the_sweep, daemon=True).start()
    main()
