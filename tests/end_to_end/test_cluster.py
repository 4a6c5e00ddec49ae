"""Writes on a Ballista cluster of separate processes."""

import os
import signal
import sys
import tempfile
from collections import Counter
from contextlib import suppress
from pathlib import Path

import numpy as np
import psutil
import pyarrow as pa
import pyarrow.parquet as pq

from cluster import BALLISTA, Cluster, wait_until
from harness import s3_server
from modes import ModeTests
from support import PROGRAM, CliTest, copy, declare, read_rows, results, rows, select

KEYS, FILES, FILE_ROWS = 60, 6, 3000
ROWS = [(row, row % KEYS) for row in range(FILES * FILE_ROWS)]


def contents(table):
    """By directory, the rows in order of file name."""
    return {
        directory.name: pa.concat_tables(
            pq.ParquetFile(it).read() for it in sorted(directory.iterdir())
        )
        for directory in table.iterdir()
    }


class ClusterTest(CliTest):
    cluster: Cluster

    def setUp(self):
        super().setUp()
        self.source = self.directory
        self.new_directory()
        self.engine = "auto"
        for file, ids in enumerate(np.arange(len(ROWS)).reshape(FILES, -1)):
            values = np.random.default_rng(file).standard_normal(len(ids) * 16, dtype=np.float32)
            vectors = pa.FixedSizeListArray.from_arrays(values, 16)
            table = pa.table({"id": ids, "k": ids % KEYS, "vector": vectors})
            pq.write_table(table, self.source / f"{file}.parquet")
        self.all = f"SELECT * FROM '{self.source}/'"

    def use(self, cluster):
        self.cluster = cluster
        self.program = (BALLISTA, "sql", f"--scheduler={cluster.address}")
        cluster.take_tasks()

    def files_by_key(self):
        return Counter(file.parent.name for file in self.table.rglob("*.parquet"))

    def assert_like_one_process(self, query, table, **options):
        self.program, program = (PROGRAM,), self.program
        alone = Path(self.enterContext(tempfile.TemporaryDirectory()))
        self.execute(copy(query, f"{alone}/", **options))
        self.program = program
        self.assertTrue(contents(table) == contents(alone))
        return alone


class SharedDirectoryTest(ClusterTest):
    @classmethod
    def setUpClass(cls):
        cls.shared = cls.enterClassContext(Cluster([True, True, False]))

    def setUp(self):
        super().setUp()
        self.use(self.shared)

    def test_each_key_has_one_file_and_each_executor_one_task(self):
        self.assertEqual(self.query(copy(self.all, min_input_size=0)), [{"count": len(ROWS)}])
        self.assert_holds(ROWS)
        self.assertEqual(list(self.files_by_key().values()), [1] * KEYS)
        (first,), (second,), (third,) = self.cluster.take_tasks()
        for (files, gpu_pages, cpu_pages), has_gpu in [
            (first, True),
            (second, True),
            (third, False),
        ]:
            self.assertEqual(
                (files > 0, gpu_pages > 0, cpu_pages > 0), (True, has_gpu, not has_gpu)
            )

    def test_order_and_options_are_those_of_one_process(self):
        query = f"{self.all} ORDER BY id % 7, id DESC"
        options = {
            "max_file_rows": 200,
            "shuffle": "off",
            "float_encoding": "byte_stream_split",
            "format.compression": "snappy",
            "format.compression::id": "gzip(2)",
            "format.max_row_group_size": 150,
            "format.bloom_filter_enabled::id": "true",
            "format.created_by": "someone",
            "format.metadata::owner": "Search",
        }
        self.execute(copy(query, **options))
        alone = self.assert_like_one_process(query, self.table, **options)
        self.assertEqual(list(self.files_by_key().values()), [2] * KEYS)

        def footer(table):
            described = pq.read_metadata(min((table / "k=0").iterdir()))
            return described.to_dict(), described.metadata

        self.assertEqual(footer(self.table), footer(alone))

    def test_the_shuffle_is_skipped_when_asked_or_of_no_use(self):
        few = f"SELECT id, k % 3 AS k FROM '{self.source}/'"
        for query, keys, options, files in [
            (self.all, "k", {"shuffle": "off"}, 3 * KEYS),
            (few, "k", {}, 3 * 3),
            (few, "k", {"shuffle": "on"}, 3),
            (self.all, "", {}, 3),
            (f"{self.all} ORDER BY id DESC", "", {}, 1),
        ]:
            with self.subTest(query=query, keys=keys, options=options):
                self.new_directory()
                self.execute(copy(query, keys=keys, **options))
                written = list(self.table.rglob("*.parquet"))
                self.assertEqual(len(written), files)
                ids = [
                    it for file in written for it in pq.ParquetFile(file).read()["id"].to_pylist()
                ]
                expected = list(reversed(range(len(ROWS))))
                self.assertEqual(ids if files == 1 else sorted(ids, reverse=True), expected)

    def test_a_target_of_one_file_and_a_join(self):
        joined = f"SELECT a.id, b.k FROM '{self.source}/' a JOIN '{self.source}/' b ON a.id = b.id"
        self.execute(copy(joined), copy(joined, shuffle="off"))
        self.assert_holds(ROWS * 2)
        self.execute(copy(self.all, "one.parquet", keys=""))
        self.assertEqual(pq.read_metadata(self.directory / "one.parquet").num_rows, len(ROWS))

    def test_a_table_sees_each_write(self):
        insert, count = (
            f"INSERT INTO t SELECT id, k FROM ({self.all})",
            "SELECT count(id) AS n FROM t",
        )
        found = self.query(declare(), insert, count, insert, count)
        self.assertEqual(found[1::2], [{"n": len(ROWS)}, {"n": 2 * len(ROWS)}])
        self.assert_holds(ROWS * 2)

    def test_explain_and_queries(self):
        plan, _ = self.execute(f"EXPLAIN FORMAT INDENT {copy(self.all)}")
        self.assertIn("cluster=shuffle by key", plan)
        self.assertEqual(
            self.query(f"SELECT count(*) AS n FROM ({self.all}) WHERE k = 1"), [{"n": 300}]
        )
        self.assertEqual(list(self.directory.iterdir()), [])

    def test_ctrl_c_cancels_the_job_and_leaves_nothing(self):
        endless = "SELECT value AS id, value % 20 AS k FROM range(1000000000000)"
        self.use(self.enterContext(Cluster([False])))
        process = self.start()
        self.send(process, copy(endless, shuffle="off", engine="cpu"))
        wait_until(lambda: list(self.directory.glob(".t.staging/*/*/")))
        process.send_signal(signal.SIGINT)
        self.finish(process, code=130)
        self.assertEqual(list(self.directory.iterdir()), [])
        wait_until(lambda: self.cluster.write_jobs()[0]["status"] != "Running")


class ModesOnClusterTest(ModeTests, CliTest):
    target = "t/"

    @classmethod
    def setUpClass(cls):
        cluster = cls.enterClassContext(Cluster([True, True]))
        cls.program = (BALLISTA, "sql", f"--scheduler={cluster.address}")

    def script(self, *statements):
        # These tests have a handful of keys, and expect one file for each.
        return super().script("SET gpu.shuffle = true", *statements)

    def stored_sizes(self):
        return {str(file): file.stat().st_size for file in self.table.rglob("*.parquet")}


class S3ClusterTest(ClusterTest):
    def test_one_file_a_key_and_nothing_else_in_the_bucket(self):
        endpoint = self.enterContext(s3_server.serve(os.environ.get("GPU_SINK_MINIO")))
        self.environment = s3_server.client_environment(endpoint)
        self.use(self.enterContext(Cluster([True, True, True], self.environment)))
        bucket = s3_server.Bucket(endpoint)
        target, query = f"s3://{bucket.name}/t/", f"{self.all} ORDER BY id"
        self.execute(*[copy(query, target, write_id="job")] * 2)
        self.assertEqual([len(tasks) for tasks in self.cluster.take_tasks()], [2] * 3)
        stored = bucket.sizes()
        self.assertEqual((len(stored), bucket.open_uploads()), (KEYS, []))
        bucket.download(self.directory)
        self.assert_holds(ROWS)
        self.assert_like_one_process(query, self.table)
        read_back = self.query(f"SELECT sum(id) AS total FROM '{target}'")
        self.assertEqual(read_back, [{"total": sum(row for row, _ in ROWS)}])

        failing = f"SELECT id, k, 1 / (id - 17000) AS x FROM '{self.source}/'"
        self.execute(copy(failing, target, shuffle="off", write_mode="overwrite"), code=1)
        # Its other tasks may still be running, and then remove what they staged.
        wait_until(lambda: bucket.sizes() == stored)


class LostExecutorTest(ClusterTest):
    """The statement succeeds with each row once, or fails and leaves the old rows alone."""

    OLD = rows(-100, [1, 2])
    QUICK_RETRIES = "SET ballista.client.io_retry_wait_time_ms = 10"

    def begin(self, **options):
        self.program = (PROGRAM,)
        self.new_directory()
        self.execute(copy(select(self.OLD)))
        self.use(self.enterContext(Cluster([True] * 3, scheduler_flags=["--executor-timeout=5"])))
        process = self.start()
        self.send(
            process,
            self.QUICK_RETRIES,
            copy(self.all, engine="gpu", write_mode="overwrite", **options),
        )
        return process

    def wait_for_tasks(self, process):
        def have_begun():
            # The staging area can vanish under the search.
            with suppress(FileNotFoundError):
                return len(list(self.directory.glob(".t.staging/*/*/"))) >= 3

        wait_until(lambda: have_begun() or process.poll() is not None)

    def check_outcome(self, process):
        _, errors = process.communicate(timeout=240)
        self.assertIn(process.returncode, (0, 1), errors)
        self.assert_holds(self.OLD if process.returncode else ROWS)
        print(f"\n{self._testMethodName}: {errors.strip()[:150] or 'succeeded'}", file=sys.stderr)

    def test_in_the_middle_of_the_write(self):
        for shuffle in ("on", "off"):
            with self.subTest(shuffle=shuffle):
                process = self.begin(shuffle=shuffle)
                self.wait_for_tasks(process)
                self.cluster.executors[1].kill()
                self.check_outcome(process)

    def test_after_its_task_and_before_the_commit(self):
        process = self.begin(shuffle="on")
        wait_until(self.cluster.write_jobs)
        process.send_signal(signal.SIGSTOP)
        wait_until(lambda: self.cluster.write_jobs()[0]["status"] not in ("Queued", "Running"))
        self.assertIn(read_rows(self.table), (sorted(self.OLD), ROWS))
        self.cluster.executors[1].kill()
        process.send_signal(signal.SIGCONT)
        self.check_outcome(process)


class LocalTest(ClusterTest):
    def test_it_runs_commands_and_files_and_leaves_no_process(self):
        work = self.source / "work"
        work.mkdir()
        self.program = (BALLISTA, "local", "--executors=3", f"--work-dir={work}")
        self.finish(self.start("-c", copy(self.all)))
        self.assert_holds(ROWS)
        script = Path(__file__).parents[2] / "sql/files_to_files.sql"
        output, _ = self.finish(self.start("-f", str(script)))
        self.assertEqual(results(output)[-1], {"vectors": 100_000, "centroids": 40})
        self.assertEqual(list(work.iterdir()), [])
        _, errors = self.finish(self.start("-c", "SELECT * FROM absent"), code=1)
        self.assertIn("absent", errors)
        commands = (it.info["cmdline"] or [] for it in psutil.process_iter(["cmdline"]))
        self.assertFalse(any(str(work) in word for command in commands for word in command))

    def test_a_scheduler_that_is_not_there_is_named(self):
        with Cluster([]) as cluster:
            self.use(cluster)
            self.assertIn("has no executors", self.finish(self.start("-c", "SELECT 1"), code=1)[1])
        errors = self.finish(self.start("-c", "SELECT 1"), code=1)[1]
        self.assertIn(f"no scheduler answers at http://{cluster.address}", errors)
