"""The process that runs a peer or our Python package. It speaks the protocol of `runner.rs`.

Each engine loads the job's input and returns the write, which uses the job's codec, leaves the keys
out of the files, and otherwise keeps the engine's defaults.
"""

import glob
import json
import os
import sys
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from importlib.util import find_spec
from pathlib import Path
from typing import Any
from urllib.parse import urlsplit

import pyarrow as pa
import pyarrow.dataset as ds
import pyarrow.parquet as pq

from harness.job import Job, sql_name, sql_names, sql_string
from harness.system import CORES

Write = Callable[[], object]
PACKAGE = "python"
DEVICE_FRAMES = 4


def _load(files: list[str]) -> pa.Table:
    def read(path: str) -> pa.Table:
        # Onto the heap: a mapped file would be paged in while the clock runs.
        with pa.OSFile(path) as file:
            return pa.ipc.open_file(file).read_all()

    with ThreadPoolExecutor(CORES) as pool:
        return pa.concat_tables(pool.map(read, files))


def _arrow_input(job: Job) -> pa.Table | ds.Dataset:
    if job.source == "memory":
        return _load(job.files)
    if job.source == "stream":
        return ds.dataset(job.files, format="ipc")
    # PyArrow can neither partition nor sort string views.
    fields = [
        field.with_type(pa.string()) if field.type == pa.string_view() else field
        for field in pq.read_schema(job.files[0])
    ]
    return ds.dataset(job.files, pa.schema(fields))


def _polars(job: Job) -> Write:
    import polars as pl

    if job.source == "memory":
        rows = pl.DataFrame(_load(job.files)).lazy()
    elif job.source == "stream":
        rows = pl.scan_ipc(job.files, glob=False)
    else:
        rows = pl.scan_parquet(job.files, glob=False)
    if job.order_by:
        rows = rows.sort(job.order_by)
    target = pl.PartitionBy(job.output, key=job.keys, include_key=False)
    # Without a provider, S3's keys come from the environment and from nowhere else.
    return lambda: rows.sink_parquet(
        target, compression=job.compression, mkdir=not job.is_to_s3, credential_provider=None
    )


def _duckdb_s3_setup(version: str) -> str:
    package = find_spec("duckdb_extension_httpfs")
    if package is None or package.origin is None:
        sys.exit("DuckDB needs an extension for S3: pip install duckdb-extension-httpfs")
    extension = Path(package.origin).parent / f"extensions/v{version}/httpfs.duckdb_extension"
    secret = {
        "KEY_ID": os.environ["AWS_ACCESS_KEY_ID"],
        "SECRET": os.environ["AWS_SECRET_ACCESS_KEY"],
        "REGION": os.environ["AWS_REGION"],
        "ENDPOINT": urlsplit(os.environ["AWS_ENDPOINT_URL"]).netloc,
    }
    fields = ", ".join(f"{name} {sql_string(value)}" for name, value in secret.items())
    return (
        f"SET autoinstall_known_extensions = false; LOAD {sql_string(str(extension))}; "
        f"CREATE SECRET (TYPE s3, URL_STYLE 'path', USE_SSL false, {fields})"
    )


def _duckdb(job: Job) -> Write:
    import duckdb

    connection = duckdb.connect()
    connection.execute("SET enable_progress_bar = false")
    if job.is_to_s3:
        connection.execute(_duckdb_s3_setup(duckdb.__version__))
    if job.source == "parquet":
        connection.read_parquet([glob.escape(file) for file in job.files]).create_view("input")
    else:
        connection.register("input", _arrow_input(job))
    # A partitioned COPY does not keep the order of its query.
    order = f", ORDER_BY ({sql_name(job.order_by)})" if job.order_by else ""
    copy = (
        f"COPY input TO {sql_string(job.output)} "
        f"(FORMAT parquet, COMPRESSION {job.compression}, "
        f"PARTITION_BY ({sql_names(job.keys)}){order})"
    )

    def write() -> None:
        if not job.is_to_s3:
            Path(job.output).parent.mkdir(exist_ok=True)
        connection.execute(copy)

    return write


def _pyarrow(job: Job) -> Write:
    rows = _arrow_input(job)
    codec = None if job.compression == "uncompressed" else job.compression
    return lambda: ds.write_dataset(
        rows.sort_by(job.order_by) if job.order_by else rows,
        job.output,
        format="parquet",
        file_options=ds.ParquetFileFormat().make_write_options(compression=codec),
        partitioning=job.keys,
        partitioning_flavor="hive",
        preserve_order=job.order_by is not None,
        # By default it refuses more than 1,024 keys, and starts new files past 900 open ones.
        max_partitions=1 << 20,
        max_open_files=1 << 20,
    )


def _package(job: Job, settings: dict[str, str]) -> Write:
    from datafusion_gpu_sink import DatasetWriter, write_dataset

    options: dict[str, Any] = {"order_by": job.order_by, "compression": job.compression}
    options |= {"progress": False} | {name[len("gpu.") :]: it for name, it in settings.items()}
    if job.source != "device":
        rows = _arrow_input(job)
        return lambda: write_dataset(
            rows if job.source == "memory" else rows.scanner().to_reader(),
            job.output,
            job.keys,
            **options,
        )
    frames = _device_frames(_load(job.files))

    def write() -> None:
        with DatasetWriter(job.output, job.keys, **options) as writer:
            for frame in frames:
                writer.write(frame)

    return write


def _device_frames(table: pa.Table) -> list[dict[str, Any]]:
    import cupy

    def on_device(column: pa.ChunkedArray) -> Any:
        array = column.combine_chunks()
        if not pa.types.is_list(array.type):
            return cupy.asarray(array.to_numpy())
        return cupy.asarray(array.flatten().to_numpy()).reshape(len(array), -1)

    rows = -(-table.num_rows // DEVICE_FRAMES)
    parts = (table.slice(start, rows) for start in range(0, table.num_rows, rows))
    return [{name: on_device(part[name]) for name in part.column_names} for part in parts]


PEERS: dict[str, Callable[[Job], Write]] = {
    "polars": _polars,
    "duckdb": _duckdb,
    "pyarrow": _pyarrow,
}


def _serve(peer: str, job: Job, settings: dict[str, str]) -> None:
    prepare = partial(_package, settings=settings) if peer == PACKAGE else PEERS[peer]
    first, *others = map(prepare, job.writes())
    pool = ThreadPoolExecutor(job.at_once)
    print("{}", flush=True)
    for _ in sys.stdin:
        start = time.perf_counter()
        running = [pool.submit(write) for write in others]
        first()
        for write in running:
            write.result()
        print(json.dumps({"seconds": time.perf_counter() - start, "metrics": {}}), flush=True)


if __name__ == "__main__":
    _serve(sys.argv[1], Job(**json.loads(sys.argv[2])), json.loads(sys.argv[3]))
