"""SQL with Python's data as tables."""

import polars as pl
import pyarrow as pa

from datafusion_gpu_sink import Session, sql
from support import PackageTest, arrays, as_table


class SqlTest(PackageTest):
    def test_a_session_copies_and_reads_back(self):
        session = Session(engine="gpu")
        session.register("Vectors.2027", arrays())
        session.sql("SET gpu.return_files = true")
        copy = f"""COPY "Vectors.2027" TO '{self.out}/' STORED AS PARQUET PARTITIONED BY (k)"""
        self.assertRegex(repr(session.sql(f"EXPLAIN {copy}")), "GpuWriteExec.*engine=gpu")
        self.assertEqual(pl.DataFrame(session.sql(copy))["rows"].to_list(), [200] * 3)
        self.assert_holds(as_table(arrays()))
        counted = session.sql(f"SELECT count(*) AS n FROM '{self.out}/'")
        self.assertEqual(pa.table(counted).to_pylist(), [{"n": 600}])

    def test_a_stream_can_be_scanned_twice(self):
        result = sql(
            "SELECT id FROM t UNION ALL SELECT id FROM t", {"t": as_table(arrays()).to_reader()}
        )
        self.assertEqual((len(result), len(pa.table(result)), len(pa.table(result))), (1200,) * 3)

    def test_errors_name_their_cause(self):
        for statement, options, message in [
            ("SELEC 1", {}, "SELEC"),
            ("SELECT * FROM absent", {}, "absent"),
            ("SELECT 1", {"write_mode": "overwrite"}, "cannot be SET"),
        ]:
            with self.subTest(statement=statement), self.assertRaisesRegex(ValueError, message):
                sql(statement, **options)
