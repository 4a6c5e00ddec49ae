#!/usr/bin/env python3
"""Times partitioned writes to a slow file system against an unpartitioned write, commit included.

A preloaded library delays every call under one directory and limits the rate of all writes there
together. Calls overlap freely: the kernel's lock on a directory is not held during the delay.
Needs Linux on x86-64 and a C compiler.

    python3 benches/slow_fs.py --engine gpu
    python3 benches/slow_fs.py emb --scale 0.05 --existing
"""

import argparse
import os
import subprocess
import sys
import tempfile
from collections import Counter
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from harness import datasets, engines, report, worker
from harness.arguments import add_runner_arguments, add_shared_arguments, positive
from harness.engines import OURS, Runner
from harness.job import Job
from harness.system import CORES, BenchError, remove_tree
from harness.workloads import WORKLOADS

LEGEND = """\
ratio: time over that of the unpartitioned write, which has the first workload's rows. before,
after: the time before the first write of data and after the last. idle: the share of the time
between them with no write in flight. GB/s: the rate over that time."""

# `Log` and `Call` of slow_fs.c.
HEADER = [(name, "i8") for name in ("delay_ns", "bytes_per_second", "count", "link_free_ns")]
CALL = [("kind", "S8"), ("start_ns", "i8"), ("end_ns", "i8"), ("bytes", "i8")]
MOST_CALLS = 1 << 22


@dataclass(frozen=True)
class Timing:
    name: str
    seconds: float
    files: int
    calls: NDArray[Any]


class SlowDirectory:
    def __init__(self, path: Path, scratch: Path) -> None:
        self.path = path
        library, log = scratch / "slow_fs.so", scratch / "log"
        source = Path(__file__).with_suffix(".c")
        compiler = [os.environ.get("CC", "cc"), "-O2", "-Wall", "-shared", "-fPIC"]
        flags = ["-U_FORTIFY_SOURCE", "-Wno-nonnull-compare", "-fno-delete-null-pointer-checks"]
        if subprocess.run([*compiler, *flags, "-o", library, source, "-ldl"]).returncode:
            raise BenchError(f"cannot compile {source}")
        layout = np.dtype([*HEADER, ("calls", CALL, MOST_CALLS)])
        self._log: NDArray[Any] = np.memmap(log, layout, mode="w+", shape=1)
        self.launcher = [
            "env",
            f"LD_PRELOAD={library}",
            f"SLOW_FS_ROOT={self.path}",
            f"SLOW_FS_LOG={log}",
        ]

    def set_speed(self, delay_ms: float, gigabytes_per_second: float) -> None:
        """Also empties the log. A rate of 0 is full speed."""
        self._log["count"] = 0
        self._log["delay_ns"] = round(delay_ms * 1e6)
        self._log["bytes_per_second"] = round(gigabytes_per_second * 1e9)

    def calls(self) -> NDArray[Any]:
        if (count := self._log["count"][0]) > MOST_CALLS:
            raise BenchError(f"more than {MOST_CALLS:,} calls")
        return np.array(self._log["calls"][0, :count])


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(
        description=__doc__, epilog=LEGEND, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    add = parser.add_argument
    add("workloads", nargs="*", default=["emb", "emb-10k"], help="of run.py (emb emb-10k)")
    add("--engine", choices=OURS, default="auto")
    add("--delay", type=positive, default=5.0, help="milliseconds added to each call (5)")
    add("--rate", type=positive, default=1.0, help="GB/s of all writes together (1)")
    add("--existing", action="store_true", help="make the target first, so no rename publishes it")
    add_shared_arguments(parser, scale=1.0)
    add_runner_arguments(parser)
    arguments = parser.parse_args()
    if unknown := set(arguments.workloads) - set(WORKLOADS):
        parser.error(f"no workload {', '.join(unknown)}: there are {', '.join(WORKLOADS)}")
    return arguments


def time_write(
    name: str, partitioned: bool, runner: Runner, slow: SlowDirectory, arguments: argparse.Namespace
) -> Timing:
    workload, output = WORKLOADS[name], slow.path / "table"
    inputs = [str(file) for file in datasets.prepare(workload, arguments.scale, arguments.dir)]
    job = Job.of(workload, inputs, str(output))
    command = runner.write_command(arguments.engine, job, partitioned)
    slow.set_speed(0, 0)
    with worker.start([*slow.launcher, *command]) as engine:
        # Once at full speed, so that starting the GPU is not timed.
        engine.run()
        remove_tree(output)
        if arguments.existing:
            output.mkdir()
        slow.set_speed(arguments.delay, arguments.rate)
        seconds = engine.run().seconds
    calls = slow.calls()
    sizes = [file.stat().st_size for file in output.rglob("*.parquet")]
    remove_tree(output)
    if not 0 < sum(sizes) <= calls["bytes"].sum():
        raise BenchError(f"{sum(sizes):,} bytes are stored, but {calls['bytes'].sum():,} were seen")
    timing = Timing(name if partitioned else "unpartitioned", seconds, len(sizes), calls)
    print(f"{timing.name}: {seconds:.3f}", file=sys.stderr)
    return timing


def cells(timing: Timing, unpartitioned_seconds: float) -> dict[str, str]:
    calls = timing.calls
    # Leaves out the owner file, which is written long before any data.
    writes = np.sort(calls[calls["bytes"] > 256], order="start_ns")
    starts, covered_until = writes["start_ns"], np.maximum.accumulate(writes["end_ns"])
    span = covered_until[-1] - starts[0]
    idle = np.maximum(starts[1:] - covered_until[:-1], 0).sum()
    kinds = Counter(kind.decode() for kind in calls["kind"])
    shares = [(kind, count / timing.files) for kind, count in kinds.most_common()]
    return {
        "write": timing.name,
        "time s": f"{timing.seconds:.3f}",
        "ratio": f"{timing.seconds / unpartitioned_seconds:.3f}",
        "before s": f"{(starts[0] - calls['start_ns'].min()) / 1e9:.3f}",
        "after s": f"{(calls['end_ns'].max() - covered_until[-1]) / 1e9:.3f}",
        "idle": f"{idle / span:.2%}",
        "GB/s": f"{writes['bytes'].sum() / span:.3f}",
        "files": f"{timing.files:,}",
        "calls a file": f"{len(calls) / timing.files:.1f}",
        "of which": ", ".join(f"{share:.1f} {kind}" for kind, share in shares if share >= 0.05),
    }


def main() -> None:
    arguments = parse_arguments()
    program = engines.find_runner(arguments.runner, arguments.profile)
    runner = Runner(program, dict(arguments.set), arguments.memory_limit)
    arguments.dir.mkdir(parents=True, exist_ok=True)
    with (
        tempfile.TemporaryDirectory(prefix="output-", dir=arguments.dir) as outputs,
        # Apart, since /dev/shm is often mounted without the right to run a library.
        tempfile.TemporaryDirectory() as scratch,
    ):
        slow = SlowDirectory(Path(outputs), Path(scratch))
        writes = [(arguments.workloads[0], False), *((name, True) for name in arguments.workloads)]
        timings = [time_write(*write, runner, slow, arguments) for write in writes]
    print(
        f"\n{arguments.engine} engine, scale {arguments.scale:g}, {CORES} cores, "
        f"{arguments.delay:g} ms a call, {arguments.rate:g} GB/s\n"
    )
    print(report.markdown([cells(timing, timings[0].seconds) for timing in timings]))


if __name__ == "__main__":
    try:
        main()
    except (BenchError, OSError) as error:
        sys.exit(f"error: {error}")
