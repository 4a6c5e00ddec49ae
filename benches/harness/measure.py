"""Times one engine on one job."""

from contextlib import nullcontext
from dataclasses import dataclass, field
from pathlib import Path

from harness import worker
from harness.engines import OURS
from harness.memory import Peak, device_memory_reader, high_water_mark
from harness.system import BenchError, remove_tree
from harness.worker import Run, TimedOutError


@dataclass
class Result:
    workload: str
    engine: str
    runs: list[Run] = field(default_factory=list)
    # Resident at the peak of any run, less what was resident with the input loaded.
    host_bytes: int | None = None
    # By the driver: the peak of the first run, and what stayed after it, mostly the CUDA context.
    driver_bytes: int | None = None
    driver_idle_bytes: int | None = None
    files: int | None = None
    stored_bytes: int | None = None
    checked: bool = False
    # Why the result does not count: a crash, a timeout or wrong output.
    problem: str | None = None

    @property
    def best(self) -> Run | None:
        return min(self.runs, key=lambda run: run.seconds, default=None)


def measure(
    result: Result, command: list[str], output: Path, repeat: int, timeout: float | None
) -> None:
    """Fills in `result`, and leaves the files of the last run in `output`."""
    read_device = device_memory_reader() if result.engine in OURS else None
    device = Peak(read_device) if read_device else None
    try:
        with worker.start(command) as engine:
            host = Peak(lambda: engine.process.memory_info().rss)
            mark_when_loaded = high_water_mark(engine.process)

            # Only the cold run is sampled, so that the warm ones have the machine to themselves.
            remove_tree(output)
            with host.sampling(), device.sampling() if device else nullcontext():
                result.runs.append(engine.run(timeout))
            if device:
                result.driver_bytes, result.driver_idle_bytes = device.bytes, device.current()
            for _ in range(repeat - 1):
                remove_tree(output)
                result.runs.append(engine.run(timeout))

            # The kernel's mark misses no spike, but it may date from loading the input.
            if (mark := high_water_mark(engine.process)) > mark_when_loaded:
                host.record(mark)
            result.host_bytes = host.bytes
    except TimedOutError as error:
        result.problem = str(error)
    except (BenchError, OSError) as error:
        result.problem = f"failed: {error}"
    else:
        sizes = [file.stat().st_size for file in output.rglob("*.parquet")]
        result.files, result.stored_bytes = len(sizes), sum(sizes)
