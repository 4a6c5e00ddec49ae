"""Peak memory as the operating system and the GPU driver see it."""

import re
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from functools import cache
from pathlib import Path

import psutil

SAMPLE_SECONDS = 0.01


class Peak:
    """The largest rise of a reading above its first value."""

    def __init__(self, read: Callable[[], int]) -> None:
        self._read = read
        self._baseline = read()
        self.bytes = 0

    def current(self) -> int:
        return self._read() - self._baseline

    def record(self, reading: int) -> None:
        self.bytes = max(self.bytes, reading - self._baseline)

    @contextmanager
    def sampling(self) -> Iterator[None]:
        stop = threading.Event()

        def sample() -> None:
            with suppress(psutil.NoSuchProcess):
                while not stop.wait(SAMPLE_SECONDS):
                    self.record(self._read())

        thread = threading.Thread(target=sample)
        thread.start()
        try:
            yield
        finally:
            stop.set()
            thread.join()


def high_water_mark(process: psutil.Process) -> int:
    """The most that was ever resident, or 0 where the kernel does not say."""
    found = re.search(r"VmHWM:\s*(\d+) kB", Path(f"/proc/{process.pid}/status").read_text())
    return int(found[1]) * 1024 if found else 0


@cache
def device_memory_reader() -> Callable[[], int] | None:
    """Reads the bytes in use on all GPUs, if NVML is there."""
    try:
        import pynvml
    except ImportError:
        return None
    try:
        pynvml.nvmlInit()
        cards = [pynvml.nvmlDeviceGetHandleByIndex(i) for i in range(pynvml.nvmlDeviceGetCount())]
    except pynvml.NVMLError:
        return None
    # Not by process: in a container the driver reports ids that are not ours.
    return lambda: sum(pynvml.nvmlDeviceGetMemoryInfo(card).used for card in cards)
