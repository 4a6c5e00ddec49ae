"""What the write modes and ids do, which is the same on every store."""

from collections.abc import Callable

from support import ENGINES, Rows, copy, declare, infer, results, rows, select

OLD, NEW = rows(0, [1, 2]), rows(100, [2, 3])


class ModeTests:
    """For a `CliTest` whose table is at `target`."""

    target: str
    # The size of each stored file, by its path as gpu.return_files gives it.
    stored_sizes: Callable[[], dict[str, int]]

    def write(self, values: Rows, **options: object) -> str:
        return copy(select(values), self.target, **options)

    def test_each_key_gets_one_file_and_return_files_describes_it(self) -> None:
        expected, described = [], []
        for run, self.engine in enumerate(ENGINES):
            values = rows(100 * run, [1, 2, 2, 3])
            files = results(self.execute(self.write(values, return_files=True))[0])
            self.assertEqual(
                sorted((it["k"], it["rows"]) for it in files), [(1, 2), (2, 4), (3, 2)]
            )
            for file in files:
                self.assertRegex(file["path"], rf"/t/k={file['k']}/[^/]+\.parquet$")
            expected += values
            described += files
        self.assertEqual(self.stored_sizes(), {it["path"]: it["bytes"] for it in described})
        self.assert_holds(expected)
        self.assertEqual(self.query_rows(declare(self.target), "SELECT * FROM t"), expected)

    def test_overwrite_replaces_every_key_and_empty_input_empties_the_table(self) -> None:
        self.execute(self.write(OLD), self.write(NEW, write_mode="overwrite"))
        self.assert_holds(NEW)
        self.execute(self.write([], write_mode="overwrite"))
        self.assert_holds([])

    def test_a_table_overwrites_itself(self) -> None:
        again = "INSERT OVERWRITE t SELECT id + 10, k + 1 FROM t"
        self.execute(self.write(OLD), declare(self.target), again, again)
        self.assert_holds([(row + 20, key + 2) for row, key in OLD])

    def test_a_table_with_an_inferred_schema_takes_inserts(self) -> None:
        shifted = "SELECT id + 10, k FROM t"
        inserts = f"INSERT OVERWRITE t {shifted}", f"INSERT INTO t {shifted}"
        self.execute(self.write(OLD), infer(self.target), *inserts)
        self.assert_holds([(row + by, key) for row, key in OLD for by in (10, 20)])

    def test_overwritten_partitions_keep_no_stale_rows(self) -> None:
        self.execute(self.write(rows(0, [1], each=3), max_file_rows=1))
        self.assertEqual(len(self.stored_sizes()), 3)
        self.execute(self.write([(9, 1)], write_mode="overwrite_partitions"))
        self.assert_holds([(9, 1)])

    def test_overwritten_partitions_spare_their_neighbours(self) -> None:
        appends = (self.write([row]) for row in [(1, 1), (2, 2), (3, 1)])
        replacements = (self.write(it, write_mode="overwrite_partitions") for it in ([(4, 2)], []))
        self.execute(*appends, *replacements)
        self.assert_holds([(1, 1), (3, 1), (4, 2)])

    def test_error_if_exists_writes_only_once(self) -> None:
        self.execute(self.write(OLD, write_mode="error_if_exists"))
        self.assert_refused(self.write(NEW, write_mode="error_if_exists"), "already exists")
        self.assert_holds(OLD)

    def test_a_write_id_replaces_its_own_files_only(self) -> None:
        others = {"job-2": [(50, 1)], "JOB": [(51, 2)]}
        self.execute(
            self.write(OLD, write_id="job"),
            *(self.write(values, write_id=name) for name, values in others.items()),
            self.write(NEW, write_id="job"),
        )
        self.assert_holds([*NEW, (50, 1), (51, 2)])

    def test_a_failed_query_changes_nothing_in_any_mode(self) -> None:
        self.execute(self.write(OLD))
        failing = "SELECT value / (20000 - value) AS id, value % 5 AS k FROM range(30000)"
        for self.engine in ENGINES:
            for mode in ("append", "overwrite", "overwrite_partitions"):
                with self.subTest(engine=self.engine, mode=mode):
                    self.assert_refused(copy(failing, self.target, write_mode=mode), "(?i)by ?zero")

    def test_an_append_that_does_not_fit_is_refused(self) -> None:
        self.execute(self.write(OLD))
        for columns, keys, message in [
            ("id, k AS j", "j", r"partitioned by \(k\).* this write by \(j\)"),
            ("id, k, k AS j", "k, j", r"this write by \(k, j\)"),
            ("id, k", "", r"this write by \(\)"),
            ("CAST(id AS VARCHAR) AS id, k", "k", "'id' is Int64 there and Utf8 here"),
            ("id, 7 AS extra, k", "k", "'extra' is NOT NULL"),
        ]:
            with self.subTest(columns=columns, keys=keys):
                self.assert_refused(copy(select(NEW, columns), self.target, keys), message)

    def test_an_append_may_add_a_nullable_column(self) -> None:
        wider = copy(select(NEW, "id, nullif(id, 100) AS extra, k"), self.target)
        self.execute(self.write(OLD), wider)
        self.assert_holds(OLD + NEW)
        counting = "SELECT count(*) AS n, count(extra) AS filled FROM t"
        counts = self.query(infer(self.target), counting)
        self.assertEqual(counts, [{"n": len(OLD + NEW), "filled": len(NEW) - 1}])

    def test_appends_at_once_keep_every_row(self) -> None:
        batches = [[rows(1000 * it + 100 * n, range(4)) for n in range(5)] for it in range(4)]
        processes = [self.start() for _ in batches]
        for process, appends in zip(processes, batches, strict=True):
            self.send(process, *map(self.write, appends))
        for process in processes:
            self.assertEqual(self.finish(process)[1], "")
        self.assert_holds([row for appends in batches for values in appends for row in values])
