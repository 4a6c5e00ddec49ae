#!/usr/bin/env python3
"""Reads a hive dataset with PyArrow, DuckDB and Polars, and compares each with the expected rows.

Values must be equal bit for bit. Rows are matched by the int64 column `id`.
"""

import argparse
import glob
import sys
from collections.abc import Callable
from functools import partial
from pathlib import Path

import duckdb
import polars as pl
import pyarrow as pa
import pyarrow.dataset as ds

from compare import ID, differences


# Every reader is asked for the keys as text, as a guess at their type would lose "007".
def read_pyarrow(dataset: Path, keys: list[str]) -> pa.Table:
    hive = ds.partitioning(pa.schema({key: pa.string() for key in keys}), flavor="hive")
    return ds.dataset(dataset, format="parquet", partitioning=hive).to_table()


def read_duckdb(dataset: Path, keys: list[str]) -> pa.Table:
    pattern = glob.escape(str(dataset)) + ("/**/*.parquet" if dataset.is_dir() else "")
    query = "FROM read_parquet(?, hive_partitioning = ?, hive_types_autocast = false)"
    return duckdb.connect().sql(query, params=[pattern, bool(keys)]).to_arrow_table()


def read_polars(dataset: Path, keys: list[str]) -> pa.Table:
    hive_schema = dict.fromkeys(keys, pl.String) or None
    rows = pl.scan_parquet(
        dataset, glob=False, hive_partitioning=bool(keys), hive_schema=hive_schema
    )
    return rows.collect().to_arrow()


READERS = {"pyarrow": read_pyarrow, "duckdb": read_duckdb, "polars": read_polars}


def read_arrow(path: Path) -> pa.Table:
    return pa.ipc.open_file(pa.memory_map(str(path))).read_all()


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("dataset", type=Path, help="a directory, or one Parquet file")
    parser.add_argument("keys", help="the key columns with commas between, or '' for none")
    parser.add_argument("expected", type=Path, help="an Arrow IPC file, with the key columns")
    parser.add_argument(
        "--skip",
        action="append",
        default=[],
        metavar="READER[:COLUMN]",
        help="leave out a reader, or a column whose type it cannot hold",
    )
    parser.add_argument("--datafusion", type=Path, help="what DataFusion read, as Arrow IPC")
    arguments = parser.parse_args()
    for skip in arguments.skip:
        if skip.partition(":")[0] not in READERS:
            parser.error(f"--skip {skip}: the readers are {', '.join(READERS)}")
    return arguments


def main() -> int:
    arguments = parse_arguments()
    keys = arguments.keys.split(",") if arguments.keys else []
    expected = read_arrow(arguments.expected)
    if missing := {ID, *keys} - set(expected.column_names):
        sys.exit(f"{arguments.expected} has no column {', '.join(sorted(missing))}")

    readers: dict[str, Callable[[], pa.Table]] = {
        name: partial(read, arguments.dataset, keys)
        for name, read in READERS.items()
        if name not in arguments.skip
    }
    if arguments.datafusion:
        readers["datafusion"] = partial(read_arrow, arguments.datafusion)

    failed = False
    for name, read in readers.items():
        skipped = [
            column for column in expected.column_names if f"{name}:{column}" in arguments.skip
        ]
        try:
            actual = read().drop_columns(skipped)
        except (OSError, pa.ArrowException, duckdb.Error, pl.exceptions.PolarsError) as error:
            messages = [f"cannot read {arguments.dataset}: {error}"]
        else:
            messages = differences(expected.drop_columns(skipped), actual)
        for message in messages:
            print(f"{name}: {message}", file=sys.stderr)
        if not messages:
            print(f"{name}: {expected.num_rows} rows are identical")
        failed |= bool(messages)
    return int(failed)


if __name__ == "__main__":
    sys.exit(main())
