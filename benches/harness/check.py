"""Checks an output against its input: each key's row count, checksum and row order."""

import json
import math
import multiprocessing
import re
import zlib
from collections.abc import Iterator
from concurrent.futures import ProcessPoolExecutor
from dataclasses import dataclass
from functools import cache, partial
from pathlib import Path
from urllib.parse import unquote

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet as pq

from harness import hashing
from harness.system import CORES, BenchError
from harness.workloads import Workload

# By the directory of each key, unescaped: its rows, and the sum of their hashes.
Digest = dict[str, tuple[int, int]]

# Of a batch, so that it is hashed within the processor's cache.
BATCH_BYTES = 1 << 20


@dataclass(frozen=True)
class Piece:
    """One of `count` shares of a file's row groups or batches."""

    path: Path
    index: int
    count: int

    def batches(self) -> Iterator[pa.RecordBatch]:
        if self.path.suffix == ".arrow":
            stored = pa.ipc.open_file(pa.memory_map(str(self.path)))
            for index in self._share_of(stored.num_record_batches):
                batch = stored.get_batch(index)
                rows = math.ceil(batch.num_rows * BATCH_BYTES / batch.nbytes)
                yield from (batch.slice(row, rows) for row in range(0, batch.num_rows, rows))
            return
        with pq.ParquetFile(self.path) as file:
            if groups := self._share_of(file.num_row_groups):
                first = file.metadata.row_group(groups[0])
                rows = math.ceil(first.num_rows * BATCH_BYTES / first.total_byte_size)
                yield from file.iter_batches(max(rows, 1), groups, use_threads=False)

    def _share_of(self, total: int) -> range:
        return range(total * self.index // self.count, total * (self.index + 1) // self.count)


@dataclass
class Summary:
    """Of a piece of an output, which holds one key."""

    rows: int = 0
    checksum: int = 0
    # The least and the greatest value of the ORDER BY column.
    span: tuple[int, int] | None = None


def expected_digest(workload: Workload, files: list[Path], passes: int) -> Digest:
    """The digest of `passes` copies of the input. That of one is kept beside the input."""
    # A digest saved by another version of the hash would fail every output.
    version = zlib.crc32(Path(hashing.__file__).read_bytes())
    # In a directory, since DataFusion takes every file beside the input for more of it.
    saved = files[0].with_name("digests") / f"{'-'.join(workload.keys)}-{version:08x}.json"
    if not saved.exists():
        digest: Digest = {}
        for part in _pool().map(partial(_digest_input, workload.keys), _pieces(files)):
            for key, (rows, checksum) in part.items():
                _add(digest, key, rows, checksum)
        saved.parent.mkdir(exist_ok=True)
        saved.write_text(json.dumps(digest))
    return {
        key: (rows * passes, checksum * passes % 2**64)
        for key, (rows, checksum) in json.loads(saved.read_text()).items()
    }


def check_output(workload: Workload, output: Path, expected: Digest) -> None:
    """Raises a `BenchError` that names the first difference."""
    pieces = _pieces(sorted(output.rglob("*.parquet"), key=_natural_order))
    summaries = _pool().map(
        partial(_summarize, workload.order_by), pieces, chunksize=len(pieces) // (8 * CORES) + 1
    )
    digest: Digest = {}
    greatest: dict[str, int] = {}
    for piece, summary in zip(pieces, summaries, strict=True):
        key = unquote(piece.path.parent.relative_to(output).as_posix())
        _add(digest, key, summary.rows, summary.checksum)
        if summary.span:
            if summary.span[0] < greatest.get(key, summary.span[0]):
                raise BenchError(f"rows out of order in {piece.path.parent.name}")
            greatest[key] = summary.span[1]

    for key in sorted(expected.keys() | digest.keys()):
        found, wanted = digest.get(key, (0, 0)), expected.get(key, (0, 0))
        if found[0] != wanted[0]:
            raise BenchError(f"{key} has {found[0]} rows, not {wanted[0]}")
        if found[1] != wanted[1]:
            raise BenchError(f"{key} has other values than the input")


@cache
def _pool() -> ProcessPoolExecutor:
    # Processes, since thousands of small files keep the interpreter busy; not forks of this one,
    # which has threads.
    return ProcessPoolExecutor(CORES, multiprocessing.get_context("forkserver"))


def _pieces(files: list[Path]) -> list[Piece]:
    count = math.ceil(4 * CORES / max(len(files), 1))
    return [Piece(file, index, count) for file in files for index in range(count)]


def _natural_order(path: Path) -> list[str]:
    """Puts data_2 before data_10."""
    return [part.zfill(20) if part.isdigit() else part for part in re.split(r"(\d+)$", path.stem)]


def _add(digest: Digest, key: str, rows: int, checksum: int) -> None:
    rows_before, checksum_before = digest.get(key, (0, 0))
    digest[key] = (rows_before + rows, (checksum_before + checksum) % 2**64)


def _directories(batch: pa.RecordBatch, columns: tuple[str, ...]) -> pa.Array:
    join = pc.binary_join_element_wise
    return join(*(join(name, batch[name].cast(pa.string()), "=") for name in columns), "/")


def _digest_input(columns: tuple[str, ...], piece: Piece) -> Digest:
    keys, hashes = [], []
    for batch in piece.batches():
        keys.append(_directories(batch, columns))
        hashes.append(hashing.hash_rows(batch.drop_columns(list(columns))))
    if not keys:
        return {}
    encoded = pa.concat_arrays(keys).dictionary_encode()
    codes = encoded.indices.to_numpy()
    checksums = np.zeros(len(encoded.dictionary), dtype=np.uint64)
    np.add.at(checksums, codes, np.concatenate(hashes))
    totals = zip(np.bincount(codes).tolist(), checksums.tolist(), strict=True)
    return dict(zip(encoded.dictionary.to_pylist(), totals, strict=True))


def _summarize(order_by: str | None, piece: Piece) -> Summary:
    summary = Summary()
    ordered = []
    try:
        for batch in piece.batches():
            summary.rows += batch.num_rows
            summary.checksum += int(hashing.hash_rows(batch).sum())
            if order_by:
                ordered.append(batch[order_by].to_numpy())
    except (OSError, pa.ArrowException) as error:
        raise BenchError(f"cannot read {piece.path}: {error}") from None
    if ordered:
        values = np.concatenate(ordered)
        if np.any(values[1:] < values[:-1]):
            raise BenchError(f"rows out of order in {piece.path.parent.name}")
        summary.span = (int(values[0]), int(values[-1]))
    return summary
