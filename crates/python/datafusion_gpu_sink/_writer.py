"""Writes without a query."""

from collections.abc import Iterable
from types import TracebackType
from typing import Any, NamedTuple

from . import _native
from ._arguments import PathLike, Size, StorageOptions, location, names, settings, surroundings
from ._inputs import source
from ._progress import ProgressOption

OrderBy = str | Iterable[str | tuple[str, str]] | None
DESCENDS = {"asc": False, "ascending": False, "desc": True, "descending": True}


class WrittenFile(NamedTuple):
    """`path` is absolute, or a URL. `key` has the value of each partition column."""

    path: str
    key: dict[str, Any]
    rows: int
    bytes: int


class DatasetWriter:
    """Appends to a partitioned dataset any number of times, and publishes all of it at once.

    As a context manager it commits on a clean exit and aborts on an exception. The arguments are
    those of `write_dataset`.
    """

    def __init__(
        self,
        path: PathLike,
        partition_by: str | Iterable[str] | None = None,
        *,
        order_by: OrderBy = None,
        storage_options: StorageOptions | None = None,
        host_memory_limit: Size | None = None,
        progress: ProgressOption = None,
        **options: object,
    ) -> None:
        self._keys = names(partition_by)
        self._writer = _native.Writer(
            location(path),
            self._keys,
            _order(order_by),
            settings(options),
            surroundings(storage_options, host_memory_limit, progress),
        )
        self._is_ended = False
        self.files: list[WrittenFile] = []
        """What the commit published."""

    def write(self, data: Any) -> None:
        """Appends rows. `data` may be freed or changed as soon as this returns."""
        self._writer.write(source(data))

    def close(self) -> list[WrittenFile]:
        """Commits, and returns the files. After a failed `write` it raises instead."""
        if not self._is_ended:
            self._finish(None)
        return self.files

    def abort(self) -> None:
        """Removes everything that has not been committed."""
        self._is_ended = True
        self._writer.abort()

    def _finish(self, last: _native.Source | None) -> list[WrittenFile]:
        self.files = [
            WrittenFile(path, dict(zip(self._keys, key, strict=True)), rows, size)
            for path, key, rows, size in self._writer.finish(last)
        ]
        self._is_ended = True
        return self.files

    def __enter__(self) -> "DatasetWriter":
        return self

    def __exit__(
        self,
        kind: type[BaseException] | None,
        error: BaseException | None,
        traceback: TracebackType | None,
    ) -> None:
        if kind is None:
            self.close()
        else:
            self.abort()


def write_dataset(
    data: Any,
    path: PathLike,
    partition_by: str | Iterable[str] | None = None,
    *,
    order_by: OrderBy = None,
    storage_options: StorageOptions | None = None,
    host_memory_limit: Size | None = None,
    progress: ProgressOption = None,
    **options: object,
) -> list[WrittenFile]:
    """Writes `data` as Parquet, one directory for each key, and returns the files.

    Args:
        data: An object with the Arrow stream or array protocol, a cuDF DataFrame, or a dict of
            arrays on the host or a GPU, in which a 2-D array is a list column.
        path: A local directory, or an s3://, gs:// or az:// URL.
        partition_by: The key columns, outermost directory first.
        order_by: The columns that order each key's rows; a pair such as ("score", "desc") descends.
        storage_options: Settings of the object store, beside those in the environment.
        host_memory_limit: Bytes, or a size such as "8 GiB".
        progress: A function that hears of it, or whether to show it. By default a terminal or a
            notebook does.
        **options: The `gpu.*` and `format.*` options without their prefix, such as `write_mode`,
            `max_file_size` and `compression`.
    """
    writer = DatasetWriter(
        path,
        partition_by,
        order_by=order_by,
        storage_options=storage_options,
        host_memory_limit=host_memory_limit,
        progress=progress,
        **options,
    )
    return writer._finish(source(data))


def _order(order_by: OrderBy) -> list[tuple[str, bool]]:
    keys = [order_by] if isinstance(order_by, str) else list(order_by or ())
    order = []
    for key in keys:
        name, direction = (key, "asc") if isinstance(key, str) else key
        if (descends := DESCENDS.get(str(direction).strip().lower())) is None:
            raise ValueError(f"order_by takes 'asc' or 'desc' for {name!r}, not {direction!r}")
        order.append((name, descends))
    return order
