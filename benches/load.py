#!/usr/bin/env python3
"""Times loading the embeddings of emb-files as one tensor: load_tensor, PyArrow and Polars.

Each engine runs in a process of its own. On a GPU the peers load to the host and then copy.

    python3 benches/load.py --scale 0.05
    python3 benches/load.py --places host,device --engines ours
"""

import argparse
import ctypes
import json
import sys
import time
from collections.abc import Callable
from importlib.util import find_spec
from typing import Any

import numpy as np
from numpy.typing import NDArray

from harness import datasets, engines, report, worker
from harness.arguments import add_input_arguments, add_runner_arguments, count
from harness.memory import Peak, high_water_mark
from harness.system import CORES, BenchError
from harness.workloads import WORKLOADS, Vectors

COLUMN = "embedding"
PLACES = {"host": None, "device": 0}
Matrix = NDArray[np.float32]


def with_pyarrow(files: list[str]) -> Matrix:
    import pyarrow.dataset as ds

    column = ds.dataset(files).to_table(columns=[COLUMN]).column(0)
    values: Matrix = np.concatenate([chunk.flatten().to_numpy() for chunk in column.chunks])
    return values.reshape(len(column), -1)


def with_polars(files: list[str]) -> Matrix:
    import polars as pl

    arrays = pl.col(COLUMN).list.to_array(Vectors.width)
    return pl.scan_parquet(files, glob=False).select(arrays).collect().to_series().to_numpy()


PEERS: dict[str, Callable[[list[str]], Matrix]] = {"pyarrow": with_pyarrow, "polars": with_polars}


class Gpu:
    """The driver calls behind `torch.from_numpy(matrix).cuda()`."""

    def __init__(self, ordinal: int) -> None:
        self._driver = ctypes.CDLL("libcuda.so.1")
        context = ctypes.c_void_p()
        self._call("cuInit", 0)
        self._call("cuDevicePrimaryCtxRetain", ctypes.byref(context), ordinal)
        self._call("cuCtxPushCurrent_v2", context)

    def _call(self, name: str, *arguments: Any) -> None:
        if status := getattr(self._driver, name)(*arguments):
            raise BenchError(f"{name} failed with status {status}")

    def upload(self, matrix: Matrix) -> ctypes.c_uint64:
        dense = np.ascontiguousarray(matrix)
        address, size = ctypes.c_uint64(), ctypes.c_size_t(dense.nbytes)
        self._call("cuMemAlloc_v2", ctypes.byref(address), size)
        self._call("cuMemcpyHtoD_v2", address, ctypes.c_void_p(dense.ctypes.data), size)
        self._call("cuCtxSynchronize")
        return address

    def free(self, address: ctypes.c_uint64) -> None:
        self._call("cuMemFree_v2", address)


def checksum(matrix: Matrix) -> int:
    """As in load.rs."""
    sums = matrix.view(np.uint32).sum(axis=1, dtype=np.uint64)
    return int((sums * np.arange(1, len(sums) + 1, dtype=np.uint64)).sum())


def serve(peer: str, job: dict[str, Any]) -> None:
    __import__(peer)
    gpu = None if job["device"] is None else Gpu(job["device"])
    print("{}", flush=True)
    for _ in sys.stdin:
        start = time.perf_counter()
        matrix = PEERS[peer](job["files"])
        address = gpu.upload(matrix) if gpu else None
        seconds = time.perf_counter() - start
        metrics = {"bytes": matrix.nbytes, "checksum": checksum(matrix) if job["checks"] else 0}
        if gpu and address:
            gpu.free(address)
        del matrix
        print(json.dumps({"seconds": seconds, "metrics": metrics}), flush=True)


def measure(command: list[str], job: dict[str, Any], repeat: int) -> tuple[list[float], int]:
    """The time of each run, and the peak of host memory beyond a tensor on the host."""
    with worker.start([*command, json.dumps(job)]) as engine:
        host = Peak(lambda: engine.process.memory_info().rss)
        with host.sampling():
            runs = [engine.run()]
        runs += [engine.run() for _ in range(repeat - 1)]
        host.record(high_water_mark(engine.process))
    on_host = int(runs[0].metrics["bytes"]) if job["device"] is None else 0
    return [run.seconds for run in runs], host.bytes - on_host


def checksum_of(command: list[str], job: dict[str, Any]) -> float:
    with worker.start([*command, json.dumps(job | {"checks": True})]) as engine:
        return engine.run().metrics["checksum"]


def some_of(known: list[str]) -> Callable[[str], list[str]]:
    def parse(text: str) -> list[str]:
        names = [name.strip().lower() for name in text.split(",")]
        if unknown := [name for name in names if name not in known]:
            raise argparse.ArgumentTypeError(f"{unknown[0]!r} is not one of {', '.join(known)}")
        return names

    return parse


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    installed = ["ours", *filter(find_spec, PEERS)]
    add = parser.add_argument
    add("--engines", type=some_of(installed), default=installed, help=",".join(installed))
    add("--places", type=some_of(list(PLACES)), default=["host"], help="host,device (host)")
    add("--repeat", type=count, default=3, help="runs of each engine, with the cold one (3)")
    add("--no-check", action="store_true", help="do not compare our tensor with PyArrow's")
    add_input_arguments(parser, scale=1.0)
    add_runner_arguments(parser)
    return parser.parse_args()


def main() -> None:
    arguments = parse_arguments()
    files = datasets.prepare(WORKLOADS["emb-files"], arguments.scale, arguments.dir)
    commands = {peer: [sys.executable, __file__, "--serve", peer] for peer in PEERS}
    if "ours" in arguments.engines:
        commands["ours"] = [str(engines.find_runner(arguments.runner, arguments.profile, "load"))]
    for place in arguments.places:
        job = {"files": list(map(str, files)), "column": COLUMN, "checks": False}
        on_place = {**job, "device": PLACES[place]}
        results = {e: measure(commands[e], on_place, arguments.repeat) for e in arguments.engines}
        peers = [min(times) for engine, (times, _) in results.items() if engine in PEERS]
        rows = [
            {
                "engine": engine,
                "time s": f"{min(times):.3f}",
                "cold s": f"{times[0]:.3f}",
                "ratio": f"{min(peers) / min(times):.2f}x" if peers else "",
                "extra host MiB": f"{extra / 2**20:,.0f}",
            }
            for engine, (times, extra) in results.items()
        ]
        print(f"\nto the {place}, scale {arguments.scale:g}, {CORES} cores\n")
        print(report.markdown(rows), flush=True)
        if "ours" in results and not arguments.no_check:
            expected = checksum_of(commands["pyarrow"], {**job, "device": None})
            if checksum_of(commands["ours"], on_place) != expected:
                raise BenchError("our tensor differs from PyArrow's")
            print("\nOur tensor has the checksum of PyArrow's.")


if __name__ == "__main__":
    try:
        if sys.argv[1:2] == ["--serve"]:
            serve(sys.argv[2], json.loads(sys.argv[3]))
        else:
            main()
    except (BenchError, OSError) as error:
        sys.exit(f"error: {error}")
