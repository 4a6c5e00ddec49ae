#!/usr/bin/env python3
"""Times emb to MinIO on loopback, commit included: this sink beside Polars and DuckDB.

Each engine first writes once through a proxy that counts its requests, untimed. The output of its
last timed run is checked against the input. DuckDB needs `pip install duckdb-extension-httpfs`,
which also picks the version of DuckDB.

    python3 benches/s3.py --cli target/release/datafusion-gpu-cli --scale 0.05
"""

import argparse
import os
import re
import shutil
import subprocess
import sys
import tempfile
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path

from harness import check, datasets, engines, report, s3_server, worker
from harness.arguments import add_shared_arguments, count
from harness.engines import OURS
from harness.job import Job, sql_string
from harness.s3_proxy import Proxy
from harness.s3_server import Bucket
from harness.system import CORES, REPOSITORY, BenchError
from harness.workloads import WORKLOADS

# Writes once, and returns the seconds that it took.
Write = Callable[[], float]


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    add = parser.add_argument
    add("workload", nargs="?", default="emb", choices=["emb", "emb-10k", "emb-int8"])
    add(
        "--engines",
        nargs="+",
        choices=[*OURS, "datafusion", "polars", "duckdb"],
        default=["auto", "polars", "duckdb"],
    )
    add("--repeat", type=count, default=3, help="timed runs of each engine (3)")
    add("--minio", default="minio", help="the server's program (minio)")
    add("--cli", type=Path, default=REPOSITORY / "target/release/datafusion-gpu-cli")
    add_shared_arguments(parser, scale=0.05)
    arguments = parser.parse_args()
    for program in (arguments.minio, arguments.cli):
        if not shutil.which(program):
            parser.error(f"there is no program {program}")
    return arguments


@contextmanager
def start_cli(
    engine: str, job: Job, environment: dict[str, str], arguments: argparse.Namespace
) -> Iterator[Write]:
    """Unlike the runner, the command line knows S3."""
    limit = ["--memory-limit", arguments.memory_limit] if arguments.memory_limit else []
    command = [arguments.cli.resolve(), "--format=csv", "--rc", os.devnull, *limit]
    pipe = subprocess.PIPE
    with subprocess.Popen(command, stdin=pipe, stdout=pipe, env=environment, text=True) as cli:

        def execute(statement: str) -> float:
            assert cli.stdin and cli.stdout
            print(f"{statement};", file=cli.stdin, flush=True)
            for line in cli.stdout:
                if elapsed := re.match(r"Elapsed ([\d.]+) seconds", line):
                    return float(elapsed[1])
            raise BenchError(f"exit code {cli.wait()}")

        files = sql_string(Path(job.files[0]).parent.as_uri() + "/")
        for statement in (
            *engines.set_statements(dict(arguments.set), engine),
            f"CREATE EXTERNAL TABLE files STORED AS ARROW LOCATION {files}",
            "CREATE TABLE input AS SELECT * FROM files",
        ):
            execute(statement)
        yield lambda: execute(engines.copy_statement(job, sql_string(f"{job.output}/")))
        cli.communicate()


@contextmanager
def start(engine: str, job: Job, endpoint: str, arguments: argparse.Namespace) -> Iterator[Write]:
    environment = s3_server.client_environment(endpoint)
    if engine in engines.IN_RUNNER:
        with start_cli(engine, job, environment, arguments) as write:
            yield write
    else:
        with worker.start(engines.peer_command(engine, job), environment) as peer:
            yield lambda: peer.run().seconds


def measure(engine: str, endpoint: str, arguments: argparse.Namespace) -> dict[str, str]:
    workload, bucket = WORKLOADS[arguments.workload], Bucket(endpoint)
    files = datasets.prepare(workload, arguments.scale, arguments.dir)
    job = Job.of(workload, list(map(str, files)), f"s3://{bucket.name}/table")
    with Proxy(endpoint) as proxy, start(engine, job, proxy.endpoint, arguments) as write:
        write()
    times = []
    with start(engine, job, endpoint, arguments) as write:
        for _ in range(arguments.repeat):
            bucket.empty()
            times.append(write())
    with tempfile.TemporaryDirectory(prefix="output-", dir=arguments.dir) as scratch:
        bucket.download(Path(scratch))
        expected = check.expected_digest(workload, files, passes=1)
        check.check_output(workload, Path(scratch, "table"), expected)
    sizes = bucket.sizes()
    bucket.empty()
    print(f"{engine}:", *(f"{seconds:.3f}" for seconds in times), file=sys.stderr)
    return {
        "engine": engine,
        "best s": f"{min(times):.3f}",
        "worst s": f"{max(times):.3f}",
        "files": f"{len(sizes):,}",
        "stored MiB": f"{sum(sizes.values()) / 2**20:,.1f}",
        "requests": f"{proxy.requests.total():,}",
        "of which": ", ".join(f"{n:,} {name}" for name, n in proxy.requests.most_common()),
        "check": "ok",
    }


def main() -> None:
    arguments = parse_arguments()
    arguments.dir.mkdir(parents=True, exist_ok=True)
    with s3_server.serve(arguments.minio, arguments.dir) as endpoint:
        rows = [measure(engine, endpoint, arguments) for engine in arguments.engines]
    print(f"\n{arguments.workload}, scale {arguments.scale:g}, {CORES} cores with the server\n")
    print(report.markdown(rows))


if __name__ == "__main__":
    try:
        main()
    except (BenchError, OSError) as error:
        sys.exit(f"error: {error}")
