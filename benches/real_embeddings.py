#!/usr/bin/env python3
"""Checks that a real model's embeddings come back bit for bit in four readers.

    python3 benches/real_embeddings.py make minilm.parquet
    python3 benches/real_embeddings.py check minilm.parquet

`make` downloads all-MiniLM-L6-v2, and needs onnxruntime, tokenizers 1.x and huggingface_hub.
`check` writes that file by centroid, and reads it with DataFusion, PyArrow, DuckDB and Polars.
"""

import argparse
import subprocess
import sys
import tempfile
from pathlib import Path

import pyarrow as pa
import pyarrow.parquet as pq

from harness import worker
from harness.engines import Runner, directory_url, find_runner
from harness.job import Job, sql_string
from harness.system import REPOSITORY, BenchError


def make(file: Path) -> None:
    # Imported here so that `check` runs without the model's packages.
    try:
        from harness.sentences import embedded_sentences
    except ImportError as error:
        raise BenchError(
            f"{error}: pip install onnxruntime 'tokenizers>=1' huggingface_hub"
        ) from None
    table = embedded_sentences()
    pq.write_table(table, file, compression="zstd", use_dictionary=False)
    print(f"{file}: {table.num_rows} sentences, {len(table['centroid'].unique())} centroids")


def check(file: Path, runner: Runner, engine: str, scratch: Path) -> None:
    table = pq.read_table(file)
    output, expected, scanned = (scratch / name for name in ("out", "expected.arrow", "read.arrow"))
    with pa.ipc.new_file(str(expected), table.schema) as writer:
        writer.write_table(table)

    job = Job("parquet", [str(file)], ["centroid"], None, str(output))
    with worker.start(runner.write_command(engine, job)) as write:
        metrics = write.run().metrics
    counts = ("rows_written", "files", "bytes_written", "gpu_pages", "cpu_pages")
    print(*(f"{name}={metrics[name]}" for name in counts), flush=True)
    if engine == "gpu" and metrics["gpu_pages"] == 0:
        raise BenchError("no page was encoded on the GPU")

    create = f"CREATE EXTERNAL TABLE written STORED AS PARQUET LOCATION {directory_url(output)}"
    # An Arrow file holds one dictionary a column, and each directory's key comes with its own.
    scan = (
        "COPY (SELECT * REPLACE (CAST(centroid AS INT) AS centroid) FROM written) "
        f"TO {sql_string(scanned.as_uri())} STORED AS ARROW"
    )
    with worker.start(runner.command([create], {"statements": [scan]})) as read:
        read.run()

    script = REPOSITORY / "tests/readers/read_back.py"
    read_back = [script, output, "centroid", expected, "--datafusion", scanned]
    if subprocess.run([sys.executable, *map(str, read_back)], check=False).returncode != 0:
        raise BenchError("not every reader got the input back")


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("step", choices=["make", "check"])
    parser.add_argument("file", type=Path)
    parser.add_argument("--engine", choices=["gpu", "cpu"], default="gpu", help="(default: gpu)")
    parser.add_argument("--runner", type=Path, help="a built benches/runner.rs")
    arguments = parser.parse_args()
    if arguments.step == "make":
        make(arguments.file)
    else:
        runner = Runner(find_runner(arguments.runner))
        with tempfile.TemporaryDirectory() as scratch:
            check(arguments.file.resolve(), runner, arguments.engine, Path(scratch))


if __name__ == "__main__":
    try:
        main()
    except (BenchError, OSError, pa.ArrowException) as error:
        sys.exit(f"error: {error}")
