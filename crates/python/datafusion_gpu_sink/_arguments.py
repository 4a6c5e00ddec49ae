"""Python's ways of saying paths and options, in the text that the library reads."""

import os
import re
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any, NamedTuple

from ._progress import Listener, ProgressOption, listener

PathLike = str | os.PathLike[str]
Size = int | str
StorageOptions = Mapping[str, Any]

# fsspec's names, which pandas and cuDF take, where object_store has others.
STORAGE_NAMES = {
    "key": "access_key_id",
    "secret": "secret_access_key",
    "anon": "skip_signature",
    "region_name": "region",
}


class Surroundings(NamedTuple):
    storage_options: list[tuple[str, str]]
    host_memory_limit: str | None
    progress: Listener | None


def surroundings(
    storage_options: StorageOptions | None, host_memory_limit: Size | None, progress: ProgressOption
) -> Surroundings:
    given = dict(storage_options or {})
    given |= given.pop("client_kwargs", {})
    pairs = [
        (STORAGE_NAMES.get(name, name), text(value))
        for name, value in given.items()
        if value is not None
    ]
    if any("endpoint" in name.lower() and value.startswith("http://") for name, value in pairs):
        pairs.insert(0, ("allow_http", "true"))
    limit = None if host_memory_limit is None else text(host_memory_limit)
    return Surroundings(pairs, limit, listener(progress))


def text(value: object) -> str:
    if isinstance(value, list | tuple):
        return ",".join(map(text, value))
    if isinstance(value, float) and value.is_integer():
        return str(int(value))
    return str(value).lower() if isinstance(value, bool) else str(value)


def settings(options: Mapping[str, object]) -> list[tuple[str, str]]:
    """None keeps a default, except that it means no compression, as in pandas and cuDF."""
    given = dict(options)
    if str(given.get("compression", "")).strip().lower() == "none":
        given["compression"] = "uncompressed"
    return [(name, text(value)) for name, value in given.items() if value is not None]


def names(given: str | Iterable[str] | None) -> list[str]:
    return [given] if isinstance(given, str) else list(given or ())


def location(path: PathLike) -> str:
    """A URL, in which no character of a local path is read as a pattern."""
    given = os.fspath(path)
    if re.match(r"[A-Za-z][A-Za-z0-9+.-]*://", given):
        return given
    if not given:
        raise ValueError("the path is empty")
    local = Path(given).expanduser().absolute()
    return local.as_uri() + ("/" if given.endswith(os.sep) or local.is_dir() else "")
