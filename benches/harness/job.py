"""One write, described so that any engine can do it."""

from dataclasses import dataclass

from harness.workloads import Source


@dataclass(frozen=True)
class Job:
    source: Source
    files: list[str]
    key: str
    order_by: str | None
    output: str

    @property
    def is_to_s3(self) -> bool:
        return self.output.startswith("s3://")


def sql_string(text: str) -> str:
    return "'" + text.replace("'", "''") + "'"


def sql_name(name: str) -> str:
    return '"' + name.replace('"', '""') + '"'
