"""The harness's check passes a right output, and names what is wrong with any other."""

import tempfile
import unittest
from pathlib import Path
from typing import Any

import pyarrow as pa
import pyarrow.parquet as pq

from harness.check import check_output, expected_digest
from harness.hashing import hash_rows
from harness.system import BenchError
from harness.workloads import Lineitem, Workload

Rows = list[tuple[Any, ...]]

WORKLOAD = Workload(Lineitem(), "parquet", keys=("k",), order_by="n")
SCHEMA = pa.schema({"n": pa.int64(), "text": pa.string(), "vector": pa.list_(pa.float32())})
FIRST, SECOND, THIRD = (1, "ab", [0.0, 1.0]), (2, "", []), (3, "c", [2.0])


def table(rows: Rows) -> pa.Table:
    return pa.Table.from_arrays(list(zip(*rows, strict=True)), schema=SCHEMA)


def check(files: dict[str, Rows]) -> None:
    with tempfile.TemporaryDirectory() as scratch:
        source, output = Path(scratch, "input.parquet"), Path(scratch, "output")
        keys = pa.array(["y", "a b", "a b"])
        pq.write_table(table([THIRD, SECOND, FIRST]).append_column("k", keys), source)
        for name, rows in files.items():
            path = output / f"{name}.parquet"
            path.parent.mkdir(parents=True, exist_ok=True)
            pq.write_table(table(rows), path)
        check_output(WORKLOAD, output, expected_digest(WORKLOAD, [source], passes=1))


class Check(unittest.TestCase):
    def test_files_of_a_key_count_in_the_order_of_their_numbers(self) -> None:
        check({"k=a%20b/data_2": [FIRST], "k=a%20b/data_10": [SECOND], "k=y/0": [THIRD]})
        with self.assertRaisesRegex(BenchError, "out of order"):
            check({"k=a%20b/data_10": [FIRST], "k=a%20b/data_2": [SECOND], "k=y/0": [THIRD]})

    def test_each_kind_of_damage_is_named(self) -> None:
        damages: list[tuple[Rows, str]] = [
            ([FIRST], "has 1 rows, not 2"),
            ([SECOND, FIRST], "out of order"),
            ([FIRST, THIRD], "other values"),
            ([(1, "ab", [-0.0, 1.0]), SECOND], "other values"),
            ([(1, "ab", [1.0, 0.0]), SECOND], "other values"),
            ([(1, "ab", [0.0, 1.0, 0.0]), SECOND], "other values"),
            ([(1, "ba", [0.0, 1.0]), SECOND], "other values"),
            ([(1, "", [0.0, 1.0]), (2, "ab", [])], "other values"),
            ([FIRST, (2, "", None)], "other values"),
            ([FIRST, (2, None, [])], "other values"),
            ([(1, "ab", [None, 1.0]), SECOND], "a NULL"),
        ]
        for rows, message in damages:
            with self.subTest(rows=rows), self.assertRaisesRegex(BenchError, message):
                check({"k=a b/0": rows, "k=y/0": [THIRD]})

    def test_a_list_of_fixed_size_hashes_as_a_plain_one(self) -> None:
        vectors = [[0.0, 1.0], [2.0, 3.0], [4.0, 5.0]]
        plain, fixed = (
            hash_rows(pa.record_batch({"v": pa.array(vectors, kind)}).slice(1)).tolist()
            for kind in (pa.list_(pa.float32()), pa.list_(pa.float32(), 2))
        )
        self.assertEqual(plain, fixed)

    def test_a_missing_key_is_named(self) -> None:
        with self.assertRaisesRegex(BenchError, "k=y has 0 rows"):
            check({"k=a b/0": [FIRST, SECOND]})
