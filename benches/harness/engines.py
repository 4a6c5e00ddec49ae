"""The command line that starts each engine on a job."""

import json
import subprocess
import sys
from dataclasses import asdict, dataclass, field
from importlib.util import find_spec
from pathlib import Path
from typing import Any

from harness.job import Job, sql_name, sql_names, sql_string
from harness.peers import PACKAGE, PEERS
from harness.system import REPOSITORY, BenchError

# Values of gpu.engine. With `datafusion` the plugin steps aside, which makes it a peer.
IN_SQL = ("gpu", "cpu", "auto", "datafusion")
DATASET_WRITER = "rust"
IN_RUNNER = (*IN_SQL, DATASET_WRITER)
OURS = (*IN_SQL[:3], DATASET_WRITER, PACKAGE)
ENGINES = (*IN_RUNNER, PACKAGE, *PEERS)


def installed_peers() -> list[str]:
    return ["datafusion", *(peer for peer in PEERS if find_spec(peer))]


def peer_command(peer: str, job: Job, settings: dict[str, str] | None = None) -> list[str]:
    """Of `settings`, the `gpu.*` options go to our package."""
    ours = {name: value for name, value in (settings or {}).items() if name.startswith("gpu.")}
    return [sys.executable, "-m", "harness.peers", peer, json.dumps(asdict(job)), json.dumps(ours)]


def directory_url(directory: Path) -> str:
    """As a SQL string. DataFusion would read a plain path as a glob pattern."""
    return sql_string(f"{directory.as_uri()}/")


def copy_statement(job: Job, target: str, partitioned: bool = True) -> str:
    order = f" ORDER BY {sql_name(job.order_by)}" if job.order_by else ""
    keys = f" PARTITIONED BY ({sql_names(job.keys)})" if partitioned else ""
    return f"COPY (SELECT * FROM input{order}) TO {target} STORED AS PARQUET{keys}"


def set_statements(settings: dict[str, str], engine: str) -> list[str]:
    settings = {**settings, "gpu.engine": engine}
    return [f"SET {name} = {sql_string(value)}" for name, value in settings.items()]


@dataclass(frozen=True)
class Runner:
    """The program of `benches/runner.rs`, and the options of its session."""

    program: Path
    settings: dict[str, str] = field(default_factory=dict)
    memory_limit: str | None = None

    def write_command(self, engine: str, job: Job, partitioned: bool = True) -> list[str]:
        files = job.files
        if job.source == "parquet":
            files = [Path(file).as_uri() for file in files]
        settings = dict(self.settings)
        if job.compression != "zstd":
            settings["datafusion.execution.parquet.compression"] = job.compression
        targets = [Path(write.output) for write in job.writes()]
        work: dict[str, Any]
        if engine == DATASET_WRITER:
            engine = settings.get("gpu.engine", "auto")
            urls = [f"{target.as_uri()}/" for target in targets]
            work = {"appends": {"targets": urls, "keys": job.keys, "order_by": job.order_by}}
        else:
            copies = [copy_statement(job, directory_url(to), partitioned) for to in targets]
            work = {"statements": copies}
        return self.command(set_statements(settings, engine), work, {job.source: files})

    def command(
        self, setup: list[str], work: dict[str, Any], table: dict[str, list[str]] | None = None
    ) -> list[str]:
        job = {"input": table, "memory_limit": self.memory_limit, "setup": setup, "work": work}
        return [str(self.program), json.dumps(job)]


def find_runner(given: Path | None, profile: str = "release", name: str = "runner") -> Path:
    """Returns the runner that the user named, or else builds one."""
    if given is not None:
        if not given.is_file():
            raise BenchError(f"there is no runner at {given}")
        return given.resolve()
    # As a test target it shares every dependency with `cargo test`.
    build = ["cargo", "test", "--no-run", f"--bench={name}", f"--profile={profile}"]
    try:
        messages = subprocess.run(
            [*build, "--message-format=json-render-diagnostics"],
            cwd=REPOSITORY,
            stdout=subprocess.PIPE,
            check=True,
        ).stdout.splitlines()
    except (OSError, subprocess.CalledProcessError) as error:
        raise BenchError(f"cannot build the runner ({error}); --runner takes a built one") from None
    return next(
        Path(message["executable"])
        for message in map(json.loads, messages)
        if message.get("executable") and message["target"]["name"] == name
    )
