"""The comparison passes what is identical, and notices the smallest difference."""

import datetime
import decimal
import subprocess
import sys
import tempfile
import unittest
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

from compare import differences

NAN = float("nan")
OTHER_NAN = np.array([0x7FF8000000000001], dtype=np.uint64).view(np.float64)[0]
POINT = pa.struct({"x": pa.float64(), "tag": pa.string_view()})
COLUMNS = {
    "id": pa.array([2, 0, 1]),
    "half": pa.array(np.array([NAN, -0.0, 1.5], dtype=np.float16)),
    "vector": pa.array([[NAN, -0.0, None], [], None], pa.list_(pa.float32())),
    "fixed": pa.array([[1, 2], [3, None], [5, 6]], pa.list_(pa.int8(), 2)),
    "points": pa.array([[{"x": -0.0, "tag": "a"}, None], None, []], pa.large_list(POINT)),
    "map": pa.array([[("a", NAN), ("b", None)], [], None], pa.map_(pa.string(), pa.float64())),
    "word": pa.array(["x", None, "x"]).dictionary_encode(),
    "bytes": pa.array([b"\xff\0", None, b"ab"], pa.binary(2)),
    "price": pa.array([decimal.Decimal("-7.25"), None, 300], pa.decimal128(9, 2)),
    "at": pa.array([1, None, 3], pa.timestamp("ms", "UTC")),
    "time": pa.array([1, None, 3], pa.time32("ms")),
    "big": pa.array([2**64 - 1, None, 0], pa.uint64()),
}
KEYS = {
    "name": pa.array(["p/q 007", None, "007"]),
    "day": pa.array([datetime.date(2024, 2, 29), None, datetime.date(1969, 1, 1)]),
    "flag": pa.array([True, None, False]),
}
DIRECTORIES = [
    "name=p%2Fq 007/day=2024-02-29/flag=true",
    "/".join(f"{key}=__HIVE_DEFAULT_PARTITION__" for key in KEYS),
    "name=007/day=1969-01-01/flag=false",
]


def read_back(expected: pa.Table) -> subprocess.CompletedProcess[str]:
    with tempfile.TemporaryDirectory() as scratch:
        dataset, saved = Path(scratch, "it's [a] set"), Path(scratch, "expected.arrow")
        for row, directory in enumerate(DIRECTORIES):
            (dataset / directory).mkdir(parents=True)
            values = {
                name: pa.array([column[row].as_py()], column.type)
                if name == "points"
                else column[row : row + 1]
                for name, column in COLUMNS.items()
            }
            pq.write_table(pa.table(values), dataset / directory / "part.parquet")
        with pa.ipc.new_file(str(saved), expected.schema) as writer:
            writer.write_table(expected)
        script = Path(__file__).with_name("read_back.py")
        command = [sys.executable, script, dataset, ",".join(KEYS), saved]
        return subprocess.run(command, capture_output=True, text=True, check=False)


class ReadBack(unittest.TestCase):
    def test_every_reader_passes_an_identical_dataset(self) -> None:
        result = read_back(pa.table(COLUMNS | KEYS))
        self.assertEqual((result.returncode, result.stderr), (0, ""))
        self.assertEqual(result.stdout.count("3 rows are identical"), 3)

    def test_every_reader_reports_a_misfiled_null_key(self) -> None:
        result = read_back(pa.table(COLUMNS | KEYS | {"flag": pa.array([True, False, False])}))
        self.assertEqual(result.returncode, 1)
        self.assertEqual(result.stderr.count("flag differs at id 0"), 3)

    def test_small_differences_are_found(self) -> None:
        for name, values, row_id in [
            ("vector", [[NAN, 0.0, None], [], None], 2),
            ("vector", [[NAN, -0.0, None], None, None], 0),
            ("vector", [[NAN, -0.0], [None], None], 0),
            ("points", [[{"x": 0.0, "tag": "a"}, None], None, []], 2),
            ("points", [[{"x": -0.0, "tag": "a"}, {}], None, []], 2),
            ("map", [[("a", OTHER_NAN), ("b", None)], [], None], 2),
            ("word", ["x", None, "y"], 1),
        ]:
            with self.subTest(name=name, values=values):
                changed = COLUMNS | {name: pa.array(values, COLUMNS[name].type)}
                (message,) = differences(pa.table(COLUMNS), pa.table(changed))
                self.assertIn(f"{name} differs at id {row_id}", message)

    def test_missing_rows_and_columns_are_found(self) -> None:
        table = pa.table(COLUMNS)
        self.assertEqual(differences(table, table.slice(1)), ["has 2 rows, not 3"])
        self.assertIn("has the columns", differences(table, table.drop_columns("map"))[0])
