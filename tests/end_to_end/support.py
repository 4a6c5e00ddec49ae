"""Runs the command line in a scratch directory, and describes small tables of (id, k) rows."""

import json
import os
import subprocess
import tempfile
import unittest
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import Any

import pyarrow.parquet as pq

PROGRAM = Path(os.environ["GPU_SINK_CLI"]).resolve()
EMULATOR = Path(os.environ["GPU_SINK_EMULATOR"]).resolve()
ENGINES = ("cpu", "gpu")
TIMEOUT = 240

Rows = list[tuple[int, int]]


def rows(first_id: int, keys: Iterable[int], each: int = 2) -> Rows:
    return list(enumerate((key for key in keys for _ in range(each)), first_id))


def select(values: Rows, columns: str = "id, k") -> str:
    listed = ", ".join(map(str, values or [(0, 0)]))
    return f"SELECT {columns} FROM (VALUES {listed}) AS v(id, k){'' if values else ' WHERE id < 0'}"


def copy(query: str, target: str = "t/", keys: str = "k", **options: object) -> str:
    """Options without a prefix are `gpu.*`."""
    named = (f"'{'' if '.' in name else 'gpu.'}{name}' '{options[name]}'" for name in options)
    return (
        f"COPY ({query}) TO '{target}' STORED AS PARQUET"
        + (f" PARTITIONED BY ({keys})" if keys else "")
        + (f" OPTIONS ({', '.join(named)})" if options else "")
    )


def declare(location: str = "t/") -> str:
    return (
        "CREATE EXTERNAL TABLE t (id BIGINT, k BIGINT) STORED AS PARQUET "
        f"PARTITIONED BY (k) LOCATION '{location}'"
    )


def infer(location: str = "t/") -> str:
    return f"CREATE EXTERNAL TABLE t STORED AS PARQUET LOCATION '{location}'"


def read_rows(table: Path) -> Rows:
    """Every file below `table` must be a whole Parquet file in a key's directory."""
    found = []
    for file in filter(Path.is_file, table.rglob("*")):
        key = int(file.parent.name.removeprefix("k="))
        with pq.ParquetFile(file) as parquet:
            found += [(row, key) for row in parquet.read(["id"])["id"].to_pylist()]
    return sorted(found)


def snapshot(directory: Path) -> dict[str, bytes | None]:
    return {
        str(path.relative_to(directory)): path.read_bytes() if path.is_file() else None
        for path in directory.rglob("*")
    }


def results(output: str) -> list[dict[str, Any]]:
    return [json.loads(line) for line in output.splitlines() if line]


class CliTest(unittest.TestCase):
    program: Sequence[str | Path] = (PROGRAM,)

    def setUp(self) -> None:
        self.engine = "cpu"
        self.environment = {name: os.environ[name] for name in os.environ if name != "RUST_LOG"}
        self.new_directory()

    def new_directory(self) -> None:
        self.directory = Path(self.enterContext(tempfile.TemporaryDirectory())).resolve()
        self.table = self.directory / "t"

    def start(self, *flags: str, launcher: Sequence[str] = ()) -> subprocess.Popen[str]:
        """Without `-c`, the program waits for statements on its standard input."""
        pipe = subprocess.PIPE
        flags = flags if "-f" in flags else ("--rc", os.devnull, *flags)
        process = subprocess.Popen(
            [*launcher, *self.program, "--quiet", "--format=nd-json", *flags],
            cwd=self.directory,
            env=self.environment | {"LD_LIBRARY_PATH": str(EMULATOR)},
            stdin=pipe,
            stdout=pipe,
            stderr=pipe,
            text=True,
        )
        self.enterContext(process)
        self.addCleanup(process.kill)
        return process

    def script(self, *statements: str) -> str:
        return "".join(f"{it};\n" for it in (f"SET gpu.engine = '{self.engine}'", *statements))

    def send(self, process: subprocess.Popen[str], *statements: str) -> None:
        process.stdin.write(self.script(*statements))
        process.stdin.close()
        # Or `communicate` would flush it.
        process.stdin = None

    def finish(self, process: subprocess.Popen[str], code: int = 0) -> tuple[str, str]:
        output, errors = process.communicate(timeout=TIMEOUT)
        self.assertEqual(process.returncode, code, errors)
        return output, errors

    def execute(
        self, *statements: str, code: int = 0, flags: Sequence[str] = ()
    ) -> tuple[str, str]:
        process = self.start(*flags)
        self.send(process, *statements)
        return self.finish(process, code)

    def query(self, *statements: str) -> list[dict[str, Any]]:
        return results(self.execute(*statements)[0])

    def query_rows(self, *statements: str) -> Rows:
        return sorted((row["id"], int(row["k"])) for row in self.query(*statements))

    def assert_holds(self, expected: Rows) -> None:
        """Also that nothing is left beside the table."""
        self.assertEqual(read_rows(self.table), sorted(expected))
        self.assertEqual([path.name for path in self.directory.iterdir()], ["t"])

    def assert_refused(self, statement: str, message: str) -> None:
        before = snapshot(self.directory)
        self.assertRegex(self.execute(statement, code=1)[1], message)
        self.assertEqual(snapshot(self.directory), before)
