"""`write_dataset` and `DatasetWriter` with data on the host."""

import datetime
import os
from pathlib import Path
from unittest import mock

import duckdb
import numpy as np
import pandas as pd
import polars as pl
import pyarrow as pa
import pyarrow.parquet as pq

from datafusion_gpu_sink import DatasetWriter, sql, write_dataset
from harness import s3_server
from support import ENGINES, PackageTest, arrays, as_table


class OnlyArray:
    def __init__(self, batch):
        self.__arrow_c_array__ = batch.__arrow_c_array__


class OnlyDeviceArray:
    def __init__(self, batch):
        self.__arrow_c_device_array__ = batch.__arrow_c_device_array__


class WriteTest(PackageTest):
    def test_every_kind_of_frame(self):
        table = as_table(arrays()).append_column("text", pa.array(["é", None, ""] * 200))
        batch = table.to_batches()[0]
        kinds = {
            "table": lambda: table,
            "batch": lambda: batch,
            "reader": lambda: pa.RecordBatchReader.from_batches(table.schema, table.to_batches(70)),
            "array protocol": lambda: OnlyArray(batch),
            "device protocol": lambda: OnlyDeviceArray(batch),
            "polars": lambda: pl.from_arrow(table),
            "pandas": lambda: table.to_pandas(),
            "duckdb": lambda: duckdb.from_arrow(table),
            "sql": lambda: sql("SELECT * FROM t", {"t": table}),
            "dict": lambda: arrays() | {"text": ["é", None, ""] * 200},
            "dict of series": lambda: dict(pl.from_arrow(table).to_dict()),
        }
        for engine in ENGINES:
            for kind, make in kinds.items():
                with self.subTest(engine=engine, kind=kind):
                    path = self.directory / f"{engine} {kind}"
                    files = write_dataset(make(), path, ["k"], engine=engine)
                    self.assertEqual(
                        [(f.key, f.rows) for f in files], [({"k": k}, 200) for k in range(3)]
                    )
                    self.assertEqual(
                        [f.bytes for f in files], [Path(f.path).stat().st_size for f in files]
                    )
                    self.assert_holds(table, path)

    def test_numpy_arrays_of_any_layout(self):
        wide = np.arange(60, dtype=np.float64).reshape(6, 10)
        frozen = np.arange(6)
        frozen.flags.writeable = False
        data = {
            "id": frozen,
            "strided": wide[:, ::2],
            "transposed": np.asfortranarray(wide),
            "swapped": np.arange(6, dtype=">i4"),
            "flags": wide % 3 == 0,
            "cube": wide.reshape(6, 2, 5).astype(np.float16),
            "masked": np.ma.masked_less(np.arange(6), 2),
            "series": pd.Series([1, None, 3, 4, 5, 6], dtype="Int64"),
            "words": np.array(list("abcdef")),
        }
        write_dataset(data, self.out)
        found = self.read().to_pydict()
        self.assertEqual(found.pop("series"), [1, None, 3, 4, 5, 6])
        self.assertEqual(found, {name: data[name].tolist() for name in data if name != "series"})

    def test_keys_come_back_as_python_values(self):
        day = datetime.date(2027, 1, 2)
        data = {"a": [True], "b": [1.5], "c": [day], "d": ["x/y"], "e": pa.array([None], pa.int8())}
        (file,) = write_dataset(data | {"v": [1]}, self.out, list(data))
        self.assertEqual(file.key, {"a": True, "b": 1.5, "c": day, "d": "x/y", "e": None})

    def test_options_as_people_type_them(self):
        for options, codec in [
            ({"compression": "ZSTD"}, "ZSTD"),
            ({"compression": None}, "UNCOMPRESSED"),
            ({"compression": "Snappy", "memory_limit": "1 GB", "sync": False}, "SNAPPY"),
            ({"format.compression": "gzip(3)", "gpu.max_file_size": 1e9, "devices": [0]}, "GZIP"),
        ]:
            with self.subTest(options=options):
                files = write_dataset(arrays(), self.out, "k", write_mode="Overwrite", **options)
                chunk = pq.read_metadata(files[0].path).row_group(0).column(0)
                self.assertEqual(chunk.compression, codec)
                self.assert_holds(as_table(arrays()))

    def test_order_and_kept_keys(self):
        order = [("id", "DESC")]
        files = write_dataset(
            arrays(), self.out, "k", order_by=order, keep_partition_by_columns=True
        )
        found = pq.ParquetFile(files[1].path).read()
        self.assertEqual(found["id"].to_pylist(), list(range(598, 0, -3)))
        self.assertEqual(found.column_names, ["id", "k", "vector"])

    def test_a_path_is_never_a_pattern(self):
        path = self.directory / "a [1]*? #%20 é"
        write_dataset(arrays(), str(path), "k")
        self.assertEqual(list(self.directory.iterdir()), [path])
        self.assertEqual(len(list(path.iterdir())), 3)

    def test_errors_are_ordinary_and_leave_nothing(self):
        for kind, message, data, options in [
            (ValueError, "unknown option 'partition_cols'", arrays(), {"partition_cols": ["k"]}),
            (ValueError, "gpu.engine cannot be 'fast'", arrays(), {"engine": "fast"}),
            (ValueError, "max_row_group_size", arrays(), {"max_row_group_size": "many"}),
            (ValueError, "host_memory_limit", arrays(), {"host_memory_limit": "a lot"}),
            (MemoryError, "8 MiB", arrays(), {"host_memory_limit": "1 MB"}),
            (ValueError, "cannot partition by 'kk'", arrays(), {"partition_by": "kk"}),
            (ValueError, "'asc' or 'desc'", arrays(), {"order_by": [("id", "up")]}),
            (ValueError, "'k' has 2 rows, and 'id' has 600", arrays() | {"k": [1, 2]}, {}),
            (TypeError, "'k' is one value", arrays() | {"k": 7}, {}),
            (TypeError, "cannot write a ndarray", np.zeros(3), {}),
        ]:
            with self.subTest(message=message), self.assertRaisesRegex(kind, message):
                write_dataset(data, self.out, **options)
            self.assert_empty()
        write_dataset(arrays(), self.out)
        with self.assertRaises(FileExistsError):
            write_dataset(arrays(), self.out, write_mode="error_if_exists")

    def test_a_stream_that_fails_leaves_nothing(self):
        table = as_table(arrays())

        def batches():
            yield from table.to_batches(100)
            raise OSError("the source broke")

        with self.assertRaisesRegex(Exception, "the source broke"):
            write_dataset(pa.RecordBatchReader.from_batches(table.schema, batches()), self.out, "k")
        self.assert_empty()

    def test_a_generator_may_use_the_package(self):
        table = as_table(arrays())

        def batches():
            yield from pa.table(sql("SELECT * FROM t", {"t": table})).to_batches()

        write_dataset(pa.RecordBatchReader.from_batches(table.schema, batches()), self.out, "k")
        self.assert_holds(table)

    def test_s3_with_the_names_of_fsspec(self):
        with s3_server.serve(None) as endpoint, mock.patch.dict(os.environ, clear=True):
            bucket = s3_server.Bucket(endpoint)
            storage = {
                "key": s3_server.ACCESS_KEY,
                "secret": s3_server.SECRET_KEY,
                "client_kwargs": {"endpoint_url": endpoint, "region_name": s3_server.REGION},
            }
            url = f"s3://{bucket.name}/out"
            files = write_dataset(arrays(), url, "k", storage_options=storage)
            self.assertEqual(
                [f.path for f in files], [f"s3://{bucket.name}/{key}" for key in bucket.sizes()]
            )
            bucket.download(self.directory)
            self.assert_holds(as_table(arrays()))
            with self.assertRaisesRegex(ValueError, "sekret"):
                write_dataset(arrays(), url, "k", storage_options=storage | {"sekret": "x"})


class WriterTest(PackageTest):
    def test_appends_give_one_file_a_key_at_the_exit(self):
        frames = [arrays(first) for first in (0, 600, 1200)]
        with DatasetWriter(self.out, ["k"]) as writer:
            writer.write(frames[0])
            writer.write(as_table(frames[1]))
            writer.write(pl.from_arrow(as_table(frames[2])))
            self.assertFalse(self.out.exists())
        self.assertEqual([file.rows for file in writer.files], [600] * 3)
        self.assert_holds(as_table(*frames))
        with self.assertRaisesRegex(ValueError, "closed"):
            writer.write(frames[0])

    def test_arrays_may_be_reused_once_write_returns(self):
        for engine in ENGINES:
            for rows in (10, 3000, 40_000):
                for wrap in (dict, as_table):
                    with self.subTest(engine=engine, rows=rows, wrap=wrap.__name__):
                        frames, reused = [arrays(n * rows, rows) for n in range(3)], arrays(0, rows)
                        options = {"engine": engine, "write_mode": "overwrite", "compression": None}
                        with DatasetWriter(self.out, "k", **options) as writer:
                            for frame in frames:
                                for name, values in frame.items():
                                    reused[name][:] = values
                                writer.write(wrap(reused))
                            reused["vector"][:] = 0
                        self.assert_holds(as_table(*frames))

    def test_an_exception_or_a_dropped_writer_aborts(self):
        with self.assertRaises(ZeroDivisionError), DatasetWriter(self.out, "k") as writer:
            writer.write(arrays())
            writer.write(arrays(1 // 0))
        self.assert_empty()
        DatasetWriter(self.out, "k").write(as_table(arrays(rows=10_000)))
        self.assert_empty()

    def test_nothing_is_published_after_a_failed_write(self):
        writer = DatasetWriter(self.out, "k")
        writer.write(arrays())
        with self.assertRaisesRegex(ValueError, "the writer has the column 'vector'"):
            writer.write(arrays(width=9))
        with self.assertRaisesRegex(ValueError, "closed"):
            writer.close()
        self.assert_empty()

    def test_no_rows_write_nothing(self):
        with DatasetWriter(self.out, "k") as writer:
            pass
        self.assertEqual(writer.files + write_dataset(arrays(rows=0), self.out, "k"), [])
        self.assert_empty()
