"""SQL, with Python's data as tables."""

from collections.abc import Mapping
from typing import Any

from . import _native
from ._arguments import Size, StorageOptions, settings, surroundings
from ._inputs import source
from ._progress import ProgressOption


class Session:
    """A DataFusion session with the plugin installed. `options` are those of `SET gpu.*`."""

    def __init__(
        self,
        *,
        storage_options: StorageOptions | None = None,
        host_memory_limit: Size | None = None,
        progress: ProgressOption = None,
        **options: object,
    ) -> None:
        named = [(name if "." in name else f"gpu.{name}", it) for name, it in settings(options)]
        self._session = _native.Session(
            named, surroundings(storage_options, host_memory_limit, progress)
        )

    def register(self, name: str, data: Any) -> None:
        """Makes `data` a table. A stream is read to its end, and data on a GPU is copied."""
        self._session.register(name, source(data))

    def sql(self, statement: str) -> _native.Table:
        """Runs one statement to its end."""
        return self._session.sql(statement)


def sql(statement: str, tables: Mapping[str, Any] | None = None, **options: Any) -> _native.Table:
    """Runs one statement in a new `Session` with these tables and options."""
    session = Session(**options)
    for name, data in (tables or {}).items():
        session.register(name, data)
    return session.sql(statement)
