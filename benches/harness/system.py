"""What the parts of the harness share: the core count, an error type and fast removal."""

import os
import subprocess
from pathlib import Path

CORES = len(os.sched_getaffinity(0))
REPOSITORY = Path(__file__).resolve().parents[2]


class BenchError(Exception):
    """A failure whose message is all that the user needs."""


def remove_tree(directory: Path) -> None:
    """Removes `directory` if it exists. One thread takes seconds to free gigabytes of tmpfs."""
    if not directory.exists():
        return
    children = [os.fsencode(child) for child in directory.iterdir()]
    shares = [f"--max-procs={CORES}", f"--max-args={len(children) // CORES + 1}"]
    command = ["xargs", "--null", *shares, "rm", "-rf", "--"]
    subprocess.run(command, input=b"\0".join(children), check=True)
    directory.rmdir()
