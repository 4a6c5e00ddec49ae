#!/usr/bin/env python3
"""Times emb-files on a Ballista cluster on this machine: our write against Ballista's own.

Both run on the same scheduler and executor processes, and the output is checked against the input.

    python3 benches/cluster.py --program target/release/datafusion-gpu-ballista --scale 0.05
"""

import argparse
import re
import subprocess
import sys
import tempfile
from pathlib import Path

from harness import check, datasets, engines, report
from harness.arguments import add_input_arguments, count
from harness.job import Job
from harness.system import CORES, BenchError
from harness.workloads import WORKLOADS

WORKLOAD = WORKLOADS["emb-files"]


def writers_of(engine: str) -> dict[str, dict[str, str]]:
    return {
        "ours": {"gpu.engine": engine, "gpu.shuffle": ""},
        "ours, no shuffle": {"gpu.engine": engine, "gpu.shuffle": "off"},
        "stock Ballista": {"gpu.engine": "datafusion"},
    }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--program", type=Path, required=True, help="datafusion-gpu-ballista")
    parser.add_argument("--engine", choices=["auto", "gpu", "cpu"], default="auto")
    parser.add_argument("--executors", type=count, default=2)
    parser.add_argument("--repeat", type=count, default=2)
    add_input_arguments(parser, scale=0.05)
    arguments = parser.parse_args()
    files = datasets.prepare(WORKLOAD, arguments.scale, arguments.dir)
    job, writers = Job.of(WORKLOAD, [], ""), writers_of(arguments.engine)

    with tempfile.TemporaryDirectory(prefix="cluster-", dir=arguments.dir) as scratch:
        runs = [
            (name, Path(scratch, f"{n}-{name}"))
            for n in range(arguments.repeat)
            for name in writers
        ]
        source = engines.directory_url(files[0].parent)
        statements = [f"CREATE EXTERNAL TABLE input STORED AS PARQUET LOCATION {source}"]
        for name, output in runs:
            statements += [f"SET {key} = '{value}'" for key, value in writers[name].items()]
            statements.append(engines.copy_statement(job, engines.directory_url(output)))
        flags = [f"--executors={arguments.executors}", f"--work-dir={scratch}", "--format=csv"]
        command = [arguments.program, "local", *flags, "-c", *statements]
        printed = subprocess.run(command, stdout=subprocess.PIPE, text=True, check=True).stdout
        times = re.findall(r"count\n\d+\n.*?Elapsed ([\d.]+) seconds", printed, re.DOTALL)

        expected = check.expected_digest(WORKLOAD, files, 1)
        rows = []
        for (name, output), seconds in zip(runs, times, strict=True):
            check.check_output(WORKLOAD, output, expected)
            written = len(list(output.rglob("*.parquet")))
            rows.append({"writer": name, "time s": seconds, "files": f"{written:,}"})
    print(f"scale {arguments.scale:g}, {arguments.executors} executors, {CORES} cores\n")
    print(report.markdown(rows))


if __name__ == "__main__":
    try:
        main()
    except (BenchError, OSError, subprocess.CalledProcessError) as error:
        sys.exit(f"error: {error}")
