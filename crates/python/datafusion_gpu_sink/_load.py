"""Files as one tensor."""

import os
import re
import warnings
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

from . import _native
from ._arguments import PathLike, StorageOptions, names, surroundings, text
from ._inputs import lend

Keys = Mapping[str, Iterable[object]] | Iterable[Mapping[str, object]]


class Request(NamedTuple):
    paths: list[str]
    columns: list[str]
    dtype: str | None
    rank: int
    world_size: int
    rows_per_rank: Sequence[int] | None
    block_rows: int | None
    keys: list[list[tuple[str, str | float | None]]] | None
    device: int | None
    shape: list[int | None] | None
    last_dim: int | None
    strict: bool
    format: str
    threads: int | None


def load_tensor(
    paths: PathLike | Iterable[PathLike],
    column: str | Iterable[str] | None = None,
    dtype: Any = None,
    *,
    rank: int = 0,
    world_size: int = 1,
    rows_per_rank: Sequence[int] | None = None,
    block_rows: int | None = None,
    keys: Keys | None = None,
    device: Any = None,
    out: Any = None,
    shape: Sequence[int | None] | None = None,
    last_dim: int | None = None,
    strict: bool = False,
    format: str = "auto",
    threads: int | None = None,
    storage_options: StorageOptions | None = None,
) -> _native.Tensor:
    """Reads Parquet or raw binary files as one row-major tensor.

    Args:
        paths: Files, directories or globs, local or as URLs.
        column: One list column, or several numeric ones.
        dtype: A name such as "float32", or a dtype of NumPy or PyTorch. `out` can stand for it.
        rank: Which of `world_size` equal intervals of the rows to load.
        rows_per_rank: The sizes of the intervals instead.
        block_rows: For binary files, deals blocks of this many rows to the ranks in turn.
        keys: Only these partition keys, as {"centroid": [7, 3]} or [{"day": d, "centroid": 7}].
            The result's `key_rows` says where each one's rows are.
        device: "cpu", "cuda:1" or an ordinal. "cuda" is GPU 0.
        out: A contiguous tensor of this rank's shape to fill, on the host or a GPU.
        shape: What all ranks' rows together must be; None or -1 is any size.
        last_dim: The items in a row, which binary files need.
        strict: Whether a column of another dtype is an error, instead of a warning.
        format: "parquet" or "binary".
    """
    lent = None if out is None else lend(out)
    if out is not None and lent is None:
        raise TypeError(f"out is a {type(out).__name__}, which has no DLPack")
    if rank < 0 or world_size < 1:
        raise ValueError(f"there is no rank {rank} in a world of {world_size}")
    given = [paths] if isinstance(paths, str | os.PathLike) else paths
    request = Request(
        paths=[_path(path) for path in given],
        columns=names(column),
        dtype=None if dtype is None else getattr(dtype, "__name__", str(dtype)),
        rank=rank,
        world_size=world_size,
        rows_per_rank=rows_per_rank,
        block_rows=block_rows,
        keys=None if keys is None else [[_part(*it) for it in key.items()] for key in _each(keys)],
        device=_ordinal(device),
        shape=None if shape is None else [None if size == -1 else size for size in shape],
        last_dim=last_dim,
        strict=strict,
        format=format,
        threads=threads,
    )
    tensor, warning = _native.load_tensor(request, lent, surroundings(storage_options, None, False))
    if warning:
        warnings.warn(warning, stacklevel=2)
    return tensor


def _path(path: PathLike) -> str:
    given = os.fspath(path)
    return str(Path(given).expanduser()) if given.startswith("~") else given


def _each(keys: Keys) -> Iterable[Mapping[str, object]]:
    if not isinstance(keys, Mapping):
        return keys
    if len(keys) == 1:
        ((name, values),) = keys.items()
        if isinstance(values, Iterable) and not isinstance(values, str):
            return [{name: value} for value in values]
    raise TypeError('keys is {"column": [values]}, or a list of dicts with one value a column')


def _part(name: str, value: Any) -> tuple[str, str | float | None]:
    plain = value.item() if hasattr(value, "item") else value
    return name, plain if plain is None or isinstance(plain, float) else text(plain)


def _ordinal(device: Any) -> int | None:
    name = str(getattr(device, "id", device)).strip().lower()
    if device is None or name == "cpu":
        return None
    if found := re.fullmatch(r"(?:cuda|gpu)(?::(\d+))?|(\d+)", name):
        return int(found[1] or found[2] or 0)
    raise ValueError(f"device cannot be {device!r}: it takes 'cpu', 'cuda:0' or an ordinal")
