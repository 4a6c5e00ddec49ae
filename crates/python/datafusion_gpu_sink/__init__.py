"""Partitioned Parquet writes on the GPU, with a CPU fallback: one file a key, all rows or none."""

from ._load import load_tensor
from ._native import Table, Tensor, __version__
from ._progress import Progress
from ._session import Session, sql
from ._writer import DatasetWriter, WrittenFile, write_dataset

__all__ = [
    "DatasetWriter",
    "Progress",
    "Session",
    "Table",
    "Tensor",
    "WrittenFile",
    "__version__",
    "load_tensor",
    "sql",
    "write_dataset",
]
