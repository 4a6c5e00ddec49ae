"""A 64-bit hash of each row that depends on every bit of it, and not on the Arrow layout."""

import zlib
from functools import cache
from typing import Any

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from harness.system import BenchError

Hashes = NDArray[np.uint64]

# Odd, so that it has an inverse modulo 2^64.
BASE = 0x9E3779B97F4A7C15
INVERSE = pow(BASE, -1, 1 << 64)
NULL = 0xD6E8FEB86659FD93


def hash_rows(batch: pa.RecordBatch) -> Hashes:
    total = np.zeros(batch.num_rows, dtype=np.uint64)
    for name, column in zip(batch.schema.names, batch.columns, strict=True):
        total += _mix(_hash_column(column) + np.uint64(zlib.crc32(name.encode())))
    # Mixed again, so that a sum over rows notices two rows that swapped a value.
    return _mix(total)


def _hash_column(column: pa.Array) -> Hashes:
    if column.null_count:
        hashes = np.full(len(column), NULL, dtype=np.uint64)
        hashes[column.is_valid().to_numpy(zero_copy_only=False)] = _hash_column(column.drop_null())
        return hashes
    kind = column.type
    if pa.types.is_dictionary(kind):
        return _hash_column(column.dictionary_decode())
    if kind in (pa.string(), pa.large_string(), pa.string_view()):
        text = column.cast(pa.large_string())
        offsets = _words(text, np.int64, extra=1)
        return _hash_runs(np.frombuffer(text.buffers()[2], dtype=np.uint8), offsets)
    if pa.types.is_fixed_size_list(kind):
        return _hash_column(column.cast(pa.list_(kind.value_type)))
    if pa.types.is_list(kind) or pa.types.is_large_list(kind):
        return _hash_runs(_bits(column.values), column.offsets.to_numpy())
    if pa.types.is_decimal(kind):
        wide = column.cast(pa.decimal128(38, kind.scale))
        halves = _words(wide, np.dtype((np.uint64, 2)))
        return _mix(_mix(halves[:, 1]) + halves[:, 0])
    return _bits(column).astype(np.uint64)


def _words(column: pa.Array, word: Any, extra: int = 0) -> NDArray[Any]:
    """The values or offsets of `column`, without a copy."""
    if column.null_count:
        raise BenchError("a NULL in a list, which no workload has")
    skipped = column.offset * np.dtype(word).itemsize
    return np.frombuffer(column.buffers()[1], word, len(column) + extra, skipped)


def _bits(column: pa.Array) -> NDArray[Any]:
    return _words(column, f"u{column.type.bit_width // 8}")


def _hash_runs(values: NDArray[Any], offsets: NDArray[Any]) -> Hashes:
    """The polynomial hash of each run between two offsets, from one prefix sum over all."""
    values = values[offsets[0] : offsets[-1]]
    edges = offsets - offsets[0]
    bits = len(values).bit_length()
    sums = np.empty(len(values) + 1, dtype=np.uint64)
    sums[0] = 0
    np.multiply(values, _powers(BASE, bits)[: len(values)], out=sums[1:])
    np.cumsum(sums, out=sums)
    hashes = np.diff(sums[edges]) * _powers(INVERSE, bits)[edges[:-1]]
    return _mix(_mix(hashes) + np.diff(edges).astype(np.uint64))


@cache
def _powers(base: int, bits: int) -> Hashes:
    return np.full(1 << bits, base, dtype=np.uint64).cumprod(dtype=np.uint64)


def _mix(words: Hashes) -> Hashes:
    """The finalizer of SplitMix64."""
    words = (words ^ (words >> np.uint64(30))) * np.uint64(0xBF58476D1CE4E5B9)
    words = (words ^ (words >> np.uint64(27))) * np.uint64(0x94D049BB133111EB)
    return words ^ (words >> np.uint64(31))
