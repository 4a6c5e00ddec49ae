"""One write, described so that any engine can do it."""

from dataclasses import dataclass, replace
from typing import Self

from harness.workloads import Compression, Source, Workload


@dataclass(frozen=True)
class Job:
    source: Source
    files: list[str]
    keys: list[str]
    order_by: str | None
    output: str
    compression: Compression = "zstd"
    at_once: int = 1

    @classmethod
    def of(cls, workload: Workload, files: list[str], output: str) -> Self:
        source, keys, order_by = workload.source, list(workload.keys), workload.order_by
        return cls(source, files, keys, order_by, output, workload.compression, workload.at_once)

    def writes(self) -> list[Self]:
        """The single writes that run at the same time."""
        if self.at_once == 1:
            return [self]
        return [replace(self, output=f"{self.output}/{n}", at_once=1) for n in range(self.at_once)]

    @property
    def is_to_s3(self) -> bool:
        return self.output.startswith("s3://")


def sql_string(text: str) -> str:
    return "'" + text.replace("'", "''") + "'"


def sql_names(names: list[str]) -> str:
    return ", ".join(map(sql_name, names))


def sql_name(name: str) -> str:
    return '"' + name.replace('"', '""') + '"'
