"""The rows of a `Vectors` input. The same rows always get the same values."""

from functools import cache
from pydoc_data.topics import topics
from typing import Any

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from harness.workloads import Vectors

Random = np.random.Generator
Numbers = NDArray[np.int64]
SHARDS = 10


def make_batch(data: Vectors, rows: range, total_rows: int) -> pa.RecordBatch:
    random = Random(np.random.SFC64(rows.start))
    ids = np.arange(rows.start, rows.stop, dtype=np.int64)

    def nulls() -> NDArray[np.bool_] | None:
        return random.random(len(ids)) < 0.5 if data.is_half_null else None

    # Drawn first, so that the vectors do not depend on the other columns.
    last = {"embedding": _embedding(data, len(ids), random, nulls())} if data.width else {}
    text = {"text": _text(data.text_bytes, len(ids), random)} if data.text_bytes else {}
    keys = _key_columns(data, _key_numbers(data, ids, total_rows, random))
    scalars = {
        f"c{n}": pa.array(_scalar(n, ids, random), mask=nulls()) for n in range(data.scalars)
    }
    return pa.record_batch(({"id": ids} if text else {}) | keys | text | scalars | last)


def _key_numbers(data: Vectors, ids: Numbers, total_rows: int, random: Random) -> NDArray[Any]:
    match data.key_order:
        case "cycle":
            return ids % data.keys
        case "sorted":
            return ids * data.keys // total_rows
        case "random":
            return random.integers(data.keys, size=len(ids), dtype=np.int32)
        case "zipf":
            weights = 1 / np.arange(1, data.keys + 1)
            return random.choice(data.keys, size=len(ids), p=weights / weights.sum())


def _key_columns(data: Vectors, numbers: NDArray[Any]) -> dict[str, Any]:
    def names(prefix: str, count: int) -> pa.Array:
        return pa.array([f"{prefix}-{n:05}" for n in range(count)])

    match data.key_type:
        case "int32":
            return {"centroid": numbers.astype(np.int32)}
        case "text":
            return {"centroid": names("cluster", data.keys).take(numbers)}
        case "pair":
            shard = names("shard", SHARDS).take(numbers % SHARDS)
            return {"shard": shard, "centroid": (numbers // SHARDS).astype(np.int32)}


def _embedding(
    data: Vectors, count: int, random: Random, nulls: NDArray[np.bool_] | None
) -> pa.Array:
    width = data.width
    lengths = random.integers(2 * width + 1, size=count) if data.is_ragged else [width] * count
    offsets = _offsets(lengths if nulls is None else np.where(nulls, 0, lengths))
    values = random.standard_normal(offsets[-1], dtype=np.float32)
    if data.element == "int8":
        values *= 32
        np.clip(np.rint(values, out=values), -128, 127, out=values)
    mask = None if nulls is None else pa.array(nulls)
    return pa.ListArray.from_arrays(offsets, values.astype(data.element, copy=False), mask=mask)


def _scalar(column: int, ids: Numbers, random: Random) -> NDArray[Any]:
    if column % 3 == 0:
        return random.standard_normal(len(ids), dtype=np.float32)
    if column % 3 == 1:
        return ids * column
    return random.integers(20, size=len(ids), dtype=np.int32)


def _text(size: int, count: int, random: Random) -> pa.Array:
    passages = np.lib.stride_tricks.sliding_window_view(_corpus(), size)
    text = passages[random.integers(len(passages), size=count)]
    offsets = _offsets([size] * count)
    return pa.StringArray.from_buffers(count, pa.py_buffer(offsets), pa.py_buffer(text))


def _offsets(lengths: Any) -> NDArray[np.int32]:
    return np.concatenate([[0], np.cumsum(lengths)]).astype(np.int32)


@cache
def _corpus() -> NDArray[np.uint8]:
    """Python's language reference, in ASCII so that it can be cut at any byte."""
    words = " ".join(topics.values()).split()
    return np.frombuffer(" ".join(words).encode("ascii", "ignore"), dtype=np.uint8)
