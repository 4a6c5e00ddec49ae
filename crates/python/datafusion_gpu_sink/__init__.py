"""Partitioned Parquet writes on the GPU, with a CPU fallback: one file a key, all rows or none."""

from ._native import Table, __version__
from ._progress import Progress
from ._session import Session, sql
from ._writer import DatasetWriter, WrittenFile, write_dataset

__all__ = [
    "DatasetWriter",
    "Progress",
    "Session",
    "Table",
    "WrittenFile",
    "__version__",
    "sql",
    "write_dataset",
]
