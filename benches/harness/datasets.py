"""Makes the input of a workload on all cores, or finds it where an earlier run left it."""

import os
import shutil
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from functools import cache
from pathlib import Path
from pydoc_data.topics import topics

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
from numpy.typing import NDArray

from harness.system import CORES, BenchError, remove_tree
from harness.workloads import Vectors, Workload

# At scale 1.
VECTOR_ROWS = 2_000_000
TPCH_SCALE = 10

VECTOR_WIDTH = 1024
VECTOR_FILES = 32
LINEITEM_FILES = 16
BATCH_ROWS = 8192
TEXT_BYTES = 200


def prepare(workload: Workload, scale: float, cache_dir: Path) -> list[Path]:
    """Returns the input files, which share a directory that holds no other input."""
    data = workload.data
    suffix = "parquet" if workload.source == "parquet" else "arrow"
    if isinstance(data, Vectors):
        name = f"{'mixed' if data.mixed else 'vectors'}-{data.element}-{data.keys}"
    else:
        name = "lineitem"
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
    starts = range(0, rows, BATCH_ROWS)
    batches = [range(start, min(start + BATCH_ROWS, rows)) for start in starts]
    files = min(VECTOR_FILES, len(batches))
    schema = _vector_batch(data, range(1)).schema

    def write_file(file: int) -> None:
        path = directory / f"part-{file:02}.{suffix}"
        share = batches[file * len(batches) // files : (file + 1) * len(batches) // files]
        made = (_vector_batch(data, batch) for batch in share)
        if suffix == "parquet":
            pq.write_table(pa.Table.from_batches(made, schema), path, compression="snappy")
        else:
            with pa.ipc.new_file(str(path), schema) as writer:
                for batch in made:
                    writer.write_batch(batch)

    # NumPy and Arrow release the interpreter lock.
    with ThreadPoolExecutor(CORES) as pool:
        list(pool.map(write_file, range(files)))


def _vector_batch(data: Vectors, rows: range) -> pa.RecordBatch:
    random = np.random.Generator(np.random.SFC64(rows.start))
    ids = np.arange(rows.start, rows.stop, dtype=np.int64)
    normal = random.standard_normal(len(rows) * VECTOR_WIDTH, dtype=np.float32)
    values = normal if data.element == "float32" else _quantize(normal)
    embedding = pa.ListArray.from_arrays(_offsets(len(rows), VECTOR_WIDTH), values)
    if not data.mixed:
        centroid = (ids % data.keys).astype(np.int32)
        return pa.record_batch({"centroid": centroid, "embedding": embedding})

    passages = np.lib.stride_tricks.sliding_window_view(_corpus(), TEXT_BYTES)
    text = passages[random.integers(len(passages), size=len(rows))]
    return pa.record_batch(
        {
            "id": ids,
            "centroid": random.integers(data.keys, size=len(rows), dtype=np.int32),
            "text": pa.StringArray.from_buffers(
                len(rows), pa.py_buffer(_offsets(len(rows), TEXT_BYTES)), pa.py_buffer(text)
            ),
            "embedding": embedding,
        }
    )


def _quantize(normal: NDArray[np.float32]) -> NDArray[np.int8]:
    normal *= 32
    np.clip(np.rint(normal, out=normal), -128, 127, out=normal)
    return normal.astype(np.int8)


def _offsets(rows: int, width: int) -> NDArray[np.int32]:
    return np.arange(rows + 1, dtype=np.int32) * width


@cache
def _corpus() -> NDArray[np.uint8]:
    """Python's language reference, in ASCII so that it can be cut at any byte."""
    words = " ".join(topics.values()).split()
    return np.frombuffer(" ".join(words).encode("ascii", "ignore"), dtype=np.uint8)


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
