"""How far a write has come, and the line that shows it."""

import sys
from collections.abc import Callable
from typing import NamedTuple

# A write that ends sooner would only flicker.
SHOW_AFTER_SECONDS = 0.5


class Progress(NamedTuple):
    """Rows taken in, bytes handed to the store, and files begun."""

    rows: int
    bytes: int
    files: int
    seconds: float
    done: bool


ProgressOption = bool | Callable[[Progress], object] | None
Listener = Callable[[int, int, int, float, bool], object]


def listener(option: ProgressOption) -> Listener | None:
    if option is None:
        option = "ipykernel" in sys.modules or (sys.stderr is not None and sys.stderr.isatty())
    if option is False:
        return None
    hear = _Line() if option is True else option
    return lambda *figures: hear(Progress(*figures))


class _Line:
    def __init__(self) -> None:
        self._width = 0

    def __call__(self, progress: Progress) -> None:
        if progress.seconds < SHOW_AFTER_SECONDS or (progress.done and not self._width):
            return
        text = (
            f"Writing: {progress.rows:,} rows, {progress.bytes / 2**20:,.0f} MiB, "
            f"{progress.files:,} files, {progress.seconds:.0f} s"
        )
        end = "\n" if progress.done else ""
        print(f"\r{text:{self._width}}", end=end, file=sys.stderr, flush=True)
        self._width = 0 if progress.done else len(text)
