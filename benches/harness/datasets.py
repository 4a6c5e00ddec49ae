"""Makes the input of a workload on all cores, or finds it where an earlier run left it."""

import os
import shutil
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from dataclasses import astuple
from pathlib import Path

import pyarrow as pa
import pyarrow.parquet as pq

from harness.system import CORES, BenchError, remove_tree
from harness.vectors import make_batch
from harness.workloads import Vectors, Workload

# At scale 1.
VECTOR_ROWS = 2_000_000
TPCH_SCALE = 10

VECTOR_FILES = 32
LINEITEM_FILES = 16


def prepare(workload: Workload, scale: float, cache_dir: Path) -> list[Path]:
    """Returns the input files, which share a directory that holds no other input."""
    data = workload.data
    suffix = "parquet" if workload.source == "parquet" else "arrow"
    name = "-".join(map(str, [type(data).__name__.lower(), *astuple(data)]))
    directory = cache_dir / f"{name}-{suffix}-x{scale}"

    if not directory.exists():
        # Renamed when whole, so that an interrupted run leaves no short input behind.
        unfinished = directory.with_name(f"{directory.name}.unfinished")
        remove_tree(unfinished)
        unfinished.mkdir(parents=True)
        if isinstance(data, Vectors):
            _write_vectors(data, max(1, round(VECTOR_ROWS * scale)), unfinished, suffix)
        else:
            _write_lineitem(TPCH_SCALE * scale, unfinished)
        unfinished.rename(directory)
    return sorted(directory.glob(f"*.{suffix}"))


def _write_vectors(data: Vectors, rows: int, directory: Path, suffix: str) -> None:
    starts = range(0, rows, data.batch_rows)
    batches = [range(start, min(start + data.batch_rows, rows)) for start in starts]
    files = min(VECTOR_FILES, len(batches))
    schema = make_batch(data, range(1), rows).schema

    def write_file(file: int) -> None:
        path = directory / f"part-{file:02}.{suffix}"
        share = batches[file * len(batches) // files : (file + 1) * len(batches) // files]
        made = (make_batch(data, batch, rows) for batch in share)
        if suffix == "parquet":
            pq.write_table(pa.Table.from_batches(made, schema), path, compression="snappy")
        else:
            with pa.ipc.new_file(str(path), schema) as writer:
                for batch in made:
                    writer.write_batch(batch)

    # NumPy and Arrow release the interpreter lock.
    with ThreadPoolExecutor(CORES) as pool:
        list(pool.map(write_file, range(files)))


def _write_lineitem(scale: float, directory: Path) -> None:
    # `pip install --target` puts programs in a bin/ beside the packages.
    places = [*os.get_exec_path(), *(str(Path(entry, "bin")) for entry in sys.path)]
    tpchgen = shutil.which("tpchgen-cli", path=os.pathsep.join(places))
    if tpchgen is None:
        raise BenchError("the lineitem workloads need tpchgen-cli: pip install tpchgen-cli")
    generated = subprocess.run(
        [
            tpchgen,
            "parquet",
            "--quiet",
            "--tables=lineitem",
            f"--scale-factor={scale}",
            f"--parts={LINEITEM_FILES}",
            f"--output-dir={directory}",
        ],
        check=False,
    )
    if generated.returncode != 0:
        raise BenchError(f"tpchgen-cli failed at TPC-H scale {scale:g}")
    for file in list((directory / "lineitem").iterdir()):
        file.rename(directory / file.name)
    (directory / "lineitem").rmdir()
