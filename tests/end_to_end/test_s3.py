"""Writes to an S3 server on loopback: the MinIO that GPU_SINK_MINIO names, or else moto."""

import os
import re
import signal
import threading
import zlib
from collections.abc import Iterator
from contextlib import contextmanager

import pyarrow.parquet as pq

import modes
from harness import s3_server
from harness.s3_proxy import Fault, Proxy, Request, Rule
from harness.s3_server import ACCESS_KEY, REGION, SECRET_KEY, Bucket
from modes import NEW, OLD
from support import ENGINES, TIMEOUT, CliTest, Rows, copy, results, select

DENIED = Fault(403, "AccessDenied")
AS_IS = {"format.compression": "uncompressed", "format.dictionary_enabled": False}
PADDING = 100_000
# Key 1 fills one part and begins another; keys 2 and 3 are small.
LARGE = [(row, 1) for row in range(100, 190)] + [(190, 2), (191, 3)]


def padded(values: Rows) -> str:
    return select(values, f"id, repeat(CAST(id AS VARCHAR), {PADDING // 3}) AS padding, k")


class S3Test(CliTest):
    @classmethod
    def setUpClass(cls) -> None:
        cls.endpoint = cls.enterClassContext(s3_server.serve(os.environ.get("GPU_SINK_MINIO")))

    def setUp(self) -> None:
        super().setUp()
        self.bucket = Bucket(self.endpoint)
        self.addCleanup(self.bucket.client.close)
        self.target = f"s3://{self.bucket.name}/t/"
        self.environment = s3_server.client_environment(self.endpoint)
        self.environment.pop("RUST_LOG", None)

    @contextmanager
    def proxy(self, rule: Rule = lambda _: None) -> Iterator[Proxy]:
        with Proxy(self.endpoint, rule) as proxy:
            self.environment["AWS_ENDPOINT_URL"] = proxy.endpoint
            try:
                yield proxy
            finally:
                self.environment["AWS_ENDPOINT_URL"] = self.endpoint

    def stored_sizes(self) -> dict[str, int]:
        return {f"s3://{self.bucket.name}/{key}": it for key, it in self.bucket.sizes().items()}

    def assert_holds(self, expected: Rows) -> None:
        self.new_directory()
        self.table.mkdir()
        self.bucket.download(self.directory)
        super().assert_holds(expected)
        self.assertEqual(self.bucket.open_uploads(), [])

    def assert_refused(self, statement: str, message: str) -> None:
        before = self.bucket.sizes()
        super().assert_refused(statement, message)
        self.assertEqual(self.bucket.sizes(), before)
        self.assertEqual(self.bucket.open_uploads(), [])


class ModesTest(modes.ModeTests, S3Test):
    pass


class TransferTest(S3Test):
    def setUp(self) -> None:
        super().setUp()
        self.execute(copy(select(OLD), self.target))
        self.overwrite = copy(padded(LARGE), self.target, write_mode="overwrite", **AS_IS)

    def test_a_large_file_goes_in_parts_and_small_ones_in_one_request(self) -> None:
        for self.engine in ENGINES:
            with self.subTest(engine=self.engine), self.proxy() as proxy:
                self.execute(self.overwrite)
                counts = [proxy.requests[name] for name in ("begin", "part", "complete", "abort")]
                self.assertEqual(counts, [1, 2, 1, 0])
                self.assert_holds(LARGE)
                self.assertEqual(len(self.bucket.sizes()), 3)
                for row in pq.read_table(self.table).to_pylist():
                    self.assertTrue(row["padding"] == str(row["id"]) * (PADDING // 3), row["id"])

    def test_a_target_that_names_one_file_is_replaced(self) -> None:
        self.bucket.empty()
        file = f"{self.target}k=1/one.parquet"
        self.execute(copy(select(OLD), file, ""), copy(select([(7, 1)]), file, ""))
        self.assert_holds([(7, 1)])
        self.assert_refused(copy(select(NEW), file, "", write_mode="error_if_exists"), "exists")

    def test_5000_keys_fit_a_small_memory_limit_at_one_request_each(self) -> None:
        keys = 5000
        query = f"SELECT value AS id, value % {keys} AS k FROM range({2 * keys})"
        with self.proxy() as proxy:
            statement = copy(query, self.target, write_mode="overwrite")
            output, _ = self.execute(statement, flags=["--memory-limit", "256m"])
        self.assertEqual(results(output), [{"count": 2 * keys}])
        # The rest are the commit, and a sign of life every 2 s.
        self.assertLess(proxy.requests.total(), keys * 1.03, proxy.requests)
        self.assert_holds([(row, row % keys) for row in range(2 * keys)])
        self.assertEqual(len(self.bucket.sizes()), keys)

    def test_a_denied_request_leaves_the_old_rows_and_no_upload(self) -> None:
        for operation, place in [
            ("part", "partNumber=2"),
            ("put", ".commit"),
            ("complete", ""),
            ("put", "3/part-"),
            ("put", ".outcome"),
        ]:

            def deny(it: Request, wanted: tuple[str, str] = (operation, place)) -> Fault | None:
                return DENIED if it.operation == wanted[0] and wanted[1] in it.path else None

            with self.subTest(operation=operation, place=place), self.proxy(deny) as proxy:
                self.assert_refused(self.overwrite, "AccessDenied")
                self.assertEqual(proxy.requests["begin"], 1)

    def test_a_query_that_fails_late_leaves_no_upload(self) -> None:
        padding = f"repeat(CAST(value / (999 - value) % 10 AS VARCHAR), {PADDING})"
        query = f"SELECT value AS id, {padding} AS padding, 1 AS k FROM range(1000)"
        options = {**AS_IS, "write_mode": "overwrite", "format.max_row_group_size": 20}
        settings = (
            "SET datafusion.execution.batch_size = 10; SET datafusion.runtime.memory_limit = '64M';"
            "SET datafusion.execution.target_partitions = 1;"
        )
        with self.proxy() as proxy:
            self.assert_refused(settings + copy(query, self.target, **options), "by zero")
        self.assertEqual((proxy.requests["begin"], proxy.requests["abort"]), (1, 1))

    def signal_at(self, wanted: str, number: int, code: int) -> None:
        """Signals the overwrite while a request that matches `wanted` waits for its reply."""
        arrived, signalled = threading.Event(), threading.Event()

        def hold(request: Request) -> Fault | None:
            if re.search(wanted, f"{request.operation} {request.path}"):
                arrived.set()
                signalled.wait(TIMEOUT)
                return Fault(503, "SlowDown")
            return None

        with self.proxy(hold):
            process = self.start()
            self.send(process, self.overwrite)
            self.assertTrue(arrived.wait(TIMEOUT))
            process.send_signal(number)
            signalled.set()
            self.finish(process, code)

    def test_ctrl_c_leaves_no_upload(self) -> None:
        self.signal_at("^part .*partNumber=2", signal.SIGINT, code=130)
        self.assert_holds(OLD)

    def test_a_killed_commit_is_settled_by_the_next_write(self) -> None:
        for wanted, way, expected in [
            (r"^put .*\.outcome", "back", OLD),
            ("^delete", "forward", LARGE),
        ]:
            with self.subTest(way=way):
                self.signal_at(wanted, signal.SIGKILL, code=-signal.SIGKILL)
                _, log = self.execute(copy(select([]), self.target))
                self.assertRegex(log, f"settled an interrupted commit to t {way}:")
                self.assert_holds(expected)

    def test_throttling_and_server_errors_are_survived(self) -> None:
        faults = [Fault(503, "SlowDown"), Fault(500, "InternalError"), Fault(502, "BadGateway")]

        def fail_twice(request: Request) -> Fault | None:
            return faults[zlib.crc32(request.path.encode()) % 3] if request.tries <= 2 else None

        with self.proxy(fail_twice) as proxy:
            self.execute(self.overwrite)
        self.assertLessEqual(
            {"list", "put", "begin", "part", "complete", "delete"}, {*proxy.faults}
        )
        self.assert_holds(LARGE)

    def test_requests_that_fail_after_taking_effect_are_survived(self) -> None:
        def lose_reply(request: Request) -> Fault | None:
            # The upload of a lost "begin" has an id that no client knows.
            is_lost = request.tries == 1 and request.operation != "begin"
            return Fault(500, "InternalError", takes_effect=True) if is_lost else None

        with self.proxy(lose_reply) as proxy:
            self.execute(self.overwrite)
        self.assertLessEqual({"put", "part", "complete", "delete"}, {*proxy.faults})
        self.assert_holds(LARGE)


class CredentialsTest(S3Test):
    def setUp(self) -> None:
        super().setUp()
        proxy = self.enterContext(self.proxy(lambda it: DENIED if "denied" in it.path else None))
        self.keys = {
            "aws.access_key_id": ACCESS_KEY,
            "aws.secret_access_key": SECRET_KEY,
            "aws.region": REGION,
            "aws.endpoint": proxy.endpoint,
            "aws.allow_http": True,
        }

    def assert_hidden(self, expected: str, *statements: str, code: int = 0) -> None:
        shown = "".join(self.execute(*statements, code=code))
        self.assertTrue(expected in shown, shown[-1000:])
        self.assertEqual([line for line in shown.splitlines() if SECRET_KEY in line][:1], [])

    def check_plans(self, **options: object) -> None:
        write = copy(select(OLD), self.target, **options)
        for form in ("", "FORMAT indent", "VERBOSE", "ANALYZE"):
            self.assert_hidden("GpuWriteExec", f"EXPLAIN {form} {write}")

    def check_writes(self, **options: object) -> None:
        self.assert_hidden('"count"', copy(select(OLD), self.target, **options))
        denied = copy(select(OLD), f"s3://{self.bucket.name}/denied/", **options)
        self.assert_hidden("AccessDenied", denied, code=1)
        self.assert_hidden("nothing", copy(select(OLD), self.target, "nothing", **options), code=1)

    def test_a_secret_in_the_environment_is_in_no_plan_log_or_error(self) -> None:
        self.environment["RUST_LOG"] = "debug"
        self.check_plans()
        self.check_writes()

    def test_a_secret_in_the_statement_is_in_no_error_or_log_of_the_sink(self) -> None:
        self.environment["RUST_LOG"] = "info,datafusion_gpu_sink=trace"
        self.check_writes(**self.keys)

    def test_a_secret_in_the_statement_is_in_no_plan(self) -> None:
        self.check_plans(**self.keys)

    def test_a_secret_in_the_statement_is_in_no_debug_log(self) -> None:
        self.environment["RUST_LOG"] = "debug"
        self.check_writes(**self.keys)
