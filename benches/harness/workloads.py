"""The workloads: an input, how an engine gets it, and how it is partitioned."""

from dataclasses import dataclass, replace
from typing import Literal

# Arrow files loaded before the clock starts, onto the host or a GPU; Arrow files read while it
# runs; or Parquet files.
Source = Literal["memory", "device", "stream", "parquet"]


@dataclass(frozen=True)
class Vectors:
    """Standard normal embeddings and an int32 key named `centroid`."""

    keys: int
    element: Literal["float32", "int8"] = "float32"
    # With an id and a text a row, and random keys in place of the row number modulo `keys`.
    mixed: bool = False


@dataclass(frozen=True)
class Lineitem:
    """The largest table of TPC-H."""


@dataclass(frozen=True)
class Workload:
    data: Vectors | Lineitem
    source: Source
    key: str = "centroid"
    order_by: str | None = None


WORKLOADS = {
    "emb": Workload(Vectors(1_000), "memory"),
    "emb-10k": Workload(Vectors(10_000), "memory"),
    "emb-int8": Workload(Vectors(1_000, element="int8"), "memory"),
    "emb-files": Workload(Vectors(1_000), "parquet"),
    "emb-mixed": Workload(Vectors(1_000, mixed=True), "stream"),
    "emb-device": Workload(Vectors(1_000), "device"),
    "li-7": Workload(Lineitem(), "parquet", key="l_shipmode"),
    "li-2526": Workload(Lineitem(), "parquet", key="l_shipdate"),
}
WORKLOADS |= {
    f"{name}-sorted": replace(WORKLOADS[name], order_by="l_partkey") for name in ("li-7", "li-2526")
}
