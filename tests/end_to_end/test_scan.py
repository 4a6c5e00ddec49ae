"""Files of other writers give the same rows through the GPU scan as through the stock one.

GPU_SINK_SCAN_FILES names a directory of more Parquet files to try.
"""

import datetime
import decimal
import os
import re
import shutil
from pathlib import Path

import duckdb
import numpy as np
import polars as pl
import pyarrow as pa
import pyarrow.parquet as pq

from support import CliTest

ROWS = 3000


def sample() -> pa.Table:
    random = np.random.default_rng(0)
    numbers = random.integers(-1000, 1000, ROWS).tolist()

    def column(make, kind):
        return pa.array([None if n % 7 == 0 else make(n) for n in numbers], kind)

    vectors = random.standard_normal((ROWS, 16), dtype=np.float32)
    return pa.table(
        {
            "flag": column(lambda n: n > 0, pa.bool_()),
            "tiny": column(lambda n: n % 100, pa.int8()),
            "counter": pa.array(range(ROWS), pa.int64()),
            "unsigned": column(lambda n: 2**31 - 1001 + n, pa.uint32()),
            "real": pa.array(random.standard_normal(ROWS)),
            "price": column(lambda n: decimal.Decimal(n) / 100, pa.decimal128(12, 2)),
            "huge": column(lambda n: decimal.Decimal(n) * 10**20, pa.decimal128(30, 0)),
            "day": column(lambda n: datetime.date(2020, 1, 1) + datetime.timedelta(n), pa.date32()),
            "moment": column(lambda n: n * 10**9, pa.timestamp("us")),
            "word": column(lambda n: "héllo"[: n % 6], pa.string()),
            "line": pa.array([f"line number {n:06}" for n in range(ROWS)]),
            "blob": column(lambda n: bytes([n % 256]) * (n % 40), pa.binary()),
            "vector": pa.array(list(vectors), pa.list_(pa.float32())),
            "tags": column(lambda n: ["a", None, f"t{n}"][: n % 4], pa.list_(pa.string())),
            "grid": column(lambda n: [[n], None, []][: n % 4], pa.list_(pa.list_(pa.int32()))),
        }
    )


def by_duckdb(options):
    def write(table, path):
        duckdb.execute(f"COPY (FROM \"table\") TO '{path}' (FORMAT parquet, {options})")

    return write


def by_pyarrow(**options):
    return lambda table, path: pq.write_table(table, path, **options)


def by_polars(**options):
    return lambda table, path: pl.from_arrow(table).write_parquet(path, **options)


DELTAS = {
    "counter": "DELTA_BINARY_PACKED",
    "tiny": "DELTA_BINARY_PACKED",
    "line": "DELTA_BYTE_ARRAY",
    "huge": "DELTA_BYTE_ARRAY",
    "word": "DELTA_LENGTH_BYTE_ARRAY",
    "real": "BYTE_STREAM_SPLIT",
    "price": "BYTE_STREAM_SPLIT",
}
WRITERS = {
    "pyarrow": by_pyarrow(),
    "pyarrow, small pages": by_pyarrow(
        data_page_size=500, write_batch_size=50, dictionary_pagesize_limit=2000, row_group_size=1100
    ),
    "pyarrow, V2": by_pyarrow(
        data_page_version="2.0", use_dictionary=False, column_encoding=DELTAS, compression="zstd"
    ),
    "duckdb": by_duckdb("COMPRESSION snappy"),
    "duckdb, V2": by_duckdb("PARQUET_VERSION V2, COMPRESSION gzip"),
    "polars": by_polars(),
    "polars, small pages": by_polars(data_page_size=1000, row_group_size=700, compression="lz4"),
}


class ScanTest(CliTest):
    def copy_with(self, engine, source):
        """Returns the rows as bytes, which tell NaNs apart, and the plan."""
        self.engine = engine
        shutil.rmtree(self.table, ignore_errors=True)
        plan, _ = self.execute(
            "SET datafusion.execution.target_partitions = 1",
            f"EXPLAIN ANALYZE COPY (SELECT * FROM '{source}') TO 't/' STORED AS PARQUET",
        )
        (file,) = self.table.iterdir()
        table = pq.read_table(file)
        return (table.schema, repr(table.to_pylist())), plan

    def compare(self, source):
        expected, _ = self.copy_with("cpu", source)
        found, plan = self.copy_with("gpu", source)
        self.assertTrue(found == expected, plan)
        return plan

    def test_other_writers(self):
        table = sample()
        for name, write in WRITERS.items():
            with self.subTest(writer=name):
                source = self.directory / "source.parquet"
                write(table, source)
                plan = self.compare(source)
                self.assertIn(f"gpu_columns=[{', '.join(table.column_names)}], metrics", plan)
                self.assertRegex(plan, r"decoded_pages=[1-9].*host_row_groups=0")

    def test_a_truncated_file_in_a_directory_is_named(self):
        source = self.directory / "in"
        source.mkdir()
        pq.write_table(sample(), source / "a.parquet")
        (source / "b.parquet").write_bytes((source / "a.parquet").read_bytes()[:1000])
        self.assert_refused("COPY (SELECT * FROM 'in/') TO 't/' STORED AS PARQUET", "in/b.parquet")

    def test_more_files(self):
        if "GPU_SINK_SCAN_FILES" not in os.environ:
            self.skipTest("GPU_SINK_SCAN_FILES is not set")
        for source in sorted(Path(os.environ["GPU_SINK_SCAN_FILES"]).glob("*.parquet")):
            with self.subTest(file=source.name):
                plan = self.compare(source)
                facts = r"(?:cpu_in_files|decoded_pages|host_row_groups|scan)=.*?(?=, \w+=)"
                print(source.name, *re.findall(facts, plan))
