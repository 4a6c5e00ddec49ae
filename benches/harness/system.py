"""What the parts of the harness share: the core count, an error type and fast removal."""

import os
import shutil
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

CORES = len(os.sched_getaffinity(0))
REPOSITORY = Path(__file__).resolve().parents[2]


class BenchError(Exception):
    """A failure whose message is all that the user needs."""


def remove_tree(directory: Path) -> None:
    """Removes `directory` if it exists. One thread takes seconds to free gigabytes of tmpfs."""
    if not directory.exists():
        return
    children = [child for child in directory.iterdir() if child.is_dir()]
    with ThreadPoolExecutor(CORES) as pool:
        list(pool.map(shutil.rmtree, children))
    shutil.rmtree(directory)
