"""The workloads: an input, how an engine gets it, and how it is partitioned."""

from dataclasses import dataclass, replace
from typing import Any, Literal

# Arrow files loaded before the clock starts, onto the host or a GPU; Arrow files read while it
# runs; or Parquet files.
Source = Literal["memory", "device", "stream", "parquet"]
Compression = Literal["zstd", "snappy", "uncompressed"]


@dataclass(frozen=True)
class Vectors:
    """Standard normal embeddings, and a key named `centroid`."""

    keys: int = 1_000
    # `cycle` is the row number modulo `keys`.
    key_order: Literal["cycle", "random", "zipf", "sorted"] = "cycle"
    # A `pair` is a text column named `shard`, and a number within it.
    key_type: Literal["int32", "text", "pair"] = "int32"
    element: Literal["float32", "float16", "int8"] = "float32"
    # 0 leaves the embedding out.
    width: int = 1024
    # Lengths from 0 to twice the width.
    is_ragged: bool = False
    # With any, each row also has an id.
    text_bytes: int = 0
    # Columns of floats, counters and small codes, in turn.
    scalars: int = 0
    is_half_null: bool = False
    batch_rows: int = 8192


@dataclass(frozen=True)
class Lineitem:
    """The largest table of TPC-H."""


@dataclass(frozen=True)
class Workload:
    data: Vectors | Lineitem
    source: Source = "memory"
    keys: tuple[str, ...] = ("centroid",)
    order_by: str | None = None
    compression: Compression = "zstd"
    # Statements that run at the same time, each to a directory of its own.
    at_once: int = 1


WORKLOADS = {
    "emb": Workload(Vectors()),
    "emb-10k": Workload(Vectors(10_000)),
    "emb-int8": Workload(Vectors(element="int8")),
    "emb-files": Workload(Vectors(), "parquet"),
    "emb-mixed": Workload(Vectors(key_order="random", text_bytes=200), "stream"),
    "emb-device": Workload(Vectors(), "device"),
    "li-7": Workload(Lineitem(), "parquet", keys=("l_shipmode",)),
    "li-2526": Workload(Lineitem(), "parquet", keys=("l_shipdate",)),
}
WORKLOADS |= {
    f"{name}-sorted": replace(WORKLOADS[name], order_by="l_partkey") for name in ("li-7", "li-2526")
}


def _shape(**changes: Any) -> Workload:
    return Workload(replace(Vectors(key_order="random", width=128), **changes))


# Each differs in one respect from vectors of 128 floats over 1,000 random keys.
SHAPES = {
    "width-3": _shape(width=3),
    "width-384": _shape(width=384),
    "width-4096": _shape(width=4096),
    "float16": _shape(element="float16"),
    "ragged": _shape(is_ragged=True),
    "text-2k": _shape(text_bytes=2048),
    "columns-500": _shape(width=0, scalars=500),
    "half-null": _shape(scalars=3, is_half_null=True),
    "zipf": _shape(key_order="zipf"),
    "one-key": _shape(keys=1),
    "keys-100k": _shape(keys=100_000),
    "text-key": _shape(key_type="text"),
    "two-keys": replace(_shape(key_type="pair"), keys=("shard", "centroid")),
    "sorted-keys": _shape(key_order="sorted"),
    "batches-100": _shape(batch_rows=100),
    "snappy": replace(_shape(), compression="snappy"),
    "uncompressed": replace(_shape(), compression="uncompressed"),
    "four-at-once": replace(_shape(), at_once=4),
}
WORKLOADS |= SHAPES
