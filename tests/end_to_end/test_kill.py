"""kill -9 and Ctrl-C at any point of a write to a local directory."""

import random
import re
import shutil
import signal
import subprocess
import sys
import time
from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path

from read_back import READERS
from stepper import Stepper
from support import ENGINES, CliTest, Rows, copy, declare, infer, read_rows, rows, select, snapshot

RUNS = 200
MOST_MISSES = 50
# What the table holds: rows of a write without an id, and of one with the id "earlier".
PLAIN, EARLIER = rows(0, [0, 1, 2]), rows(100, [2, 3])
OLD = PLAIN + EARLIER
NEW = rows(200, [1, 2, 4, 5])
MARKER = [(999, 0)]
SHIFTED = "SELECT id + 1000 AS id, k + 1 AS k FROM t"


@dataclass(frozen=True)
class Write:
    statements: tuple[str, ...]
    # The rows after the write, given those before it.
    effect: Callable[[Rows], Rows]
    has_id: bool = False


def replacing(replaced: Rows) -> Callable[[Rows], Rows]:
    return lambda before: [row for row in before if row not in replaced + NEW] + NEW


def shift(before: Rows) -> Rows:
    return [(row + 1000, key + 1) for row, key in before]


WRITES = {
    "append": Write((copy(select(NEW)),), lambda before: before + NEW),
    "append with a new id": Write((copy(select(NEW), write_id="job"),), replacing([]), True),
    "append with a used id": Write(
        (copy(select(NEW), write_id="earlier"),), replacing(EARLIER), True
    ),
    "INSERT OVERWRITE of itself": Write((declare(), f"INSERT OVERWRITE t {SHIFTED}"), shift),
    "COPY over itself": Write((declare(), copy(SHIFTED, write_mode="overwrite")), shift),
}


class InterruptedWriteTest(CliTest):
    def setUp(self) -> None:
        super().setUp()
        self.execute(copy(select(PLAIN)), copy(select(EARLIER), write_id="earlier"))
        self.original = self.table

    def start_on_old_table(self) -> subprocess.Popen[str]:
        self.new_directory()
        shutil.copytree(self.original, self.table)
        return self.start()

    def staging(self, pattern: str) -> list[Path]:
        return list(self.directory.glob(f".t.staging/{pattern}"))

    def has_staged_files_only(self) -> bool:
        has_bytes = any(file.stat().st_size for file in self.staging("*/*/*"))
        return has_bytes and not any(map(self.staging, ("*.commit", "*.outcome", "*.trash")))

    def time_write(self, write: Write) -> float:
        process = self.start_on_old_table()
        started = time.monotonic()
        self.send(process, *write.statements)
        self.finish(process)
        return time.monotonic() - started

    def count_commit_steps(self, write: Write) -> Counter[str]:
        """How many steps of the commit have a record, and how many an outcome too."""
        steps: Counter[str] = Counter()
        process = self.start_on_old_table()
        with Stepper(process.pid, self.directory) as stepper:
            self.send(process, *write.statements)
            while stepper.step():
                if self.staging("*.commit"):
                    steps.update(
                        entry for entry in ("*.commit", "*.outcome") if self.staging(entry)
                    )
        self.finish(process)
        self.assert_holds(write.effect(OLD))
        return steps

    @contextmanager
    def stopped(
        self, write: Write, reached: Callable[[], object], steps: int = 0
    ) -> Iterator[subprocess.Popen[str]]:
        """Holds a write still, up to `steps` after `reached` came true and while it is true."""
        for misses in range(MOST_MISSES):
            process = self.start_on_old_table()
            with Stepper(process.pid, self.directory) as stepper:
                self.send(process, *write.statements)
                further = (stepper.step() for _ in range(steps - misses))
                if stepper.run_until(reached) and all(further) and reached():
                    yield process
                    return
            self.finish(process)
        self.fail("the write never stopped at the wanted point")

    def signal_in_commit(
        self, write: Write, entry: str, steps: int, number: int
    ) -> subprocess.Popen[str]:
        def is_reached() -> bool:
            return bool(self.staging("*.commit") and self.staging(entry))

        with self.stopped(write, is_reached, steps) as process:
            process.send_signal(number)
        return process

    def kill_after(self, write: Write, seconds: float) -> subprocess.Popen[str]:
        process = self.start_on_old_table()
        self.send(process, *write.statements)
        time.sleep(seconds)
        process.kill()
        return process

    def check_recovery(self, write: Write, reruns_at_once: bool) -> str:
        """Settles a killed write with another, and returns where the kill had landed."""
        old, new = sorted(OLD), sorted(write.effect(OLD))
        if self.staging("*.commit"):
            landed = "forward" if self.staging("*.outcome") else "back"
            settled, announced = new if landed == "forward" else old, [landed]
        else:
            settled, announced = read_rows(self.table), []
            self.assertIn(settled, (old, new))
            landed = "after" if settled == new else "staging" if self.staging("*") else "before"

        if reruns_at_once:
            _, log = self.execute(*write.statements)
            self.assert_holds(write.effect(settled))
        else:
            _, log = self.execute(copy(select(MARKER)))
            self.assert_holds(settled + MARKER)
            if write.has_id:
                self.execute(*write.statements)
                self.assert_holds(new + MARKER)
        self.assertEqual(re.findall(r"settled an interrupted commit to \S+ (\w+):", log), announced)
        return landed

    def test_a_killed_write_is_settled_to_the_old_rows_or_the_new(self) -> None:
        steps = {name: self.count_commit_steps(write) for name, write in WRITES.items()}
        seconds: dict[tuple[str, str], float] = {}
        landings: Counter[tuple[str, str]] = Counter()
        for seed in range(RUNS):
            chance = random.Random(seed)
            name, write = list(WRITES.items())[seed % len(WRITES)]
            # The emulator is slow, and the engines share the commit.
            self.engine = "gpu" if chance.random() < 0.1 else "cpu"
            with self.subTest(seed=seed, write=name, engine=self.engine):
                if seed % 2:
                    entry = chance.choice(["*.commit", "*.commit", "*.outcome"])
                    further = int(chance.random() * steps[name][entry])
                    process = self.signal_in_commit(write, entry, further, signal.SIGKILL)
                else:
                    if (name, self.engine) not in seconds:
                        seconds[name, self.engine] = self.time_write(write)
                    process = self.kill_after(write, chance.random() * seconds[name, self.engine])
                process.communicate()
                self.assertIn(process.returncode, (0, -signal.SIGKILL))
                self.engine = "cpu"
                landings[name, self.check_recovery(write, chance.random() < 0.5)] += 1

        totals = Counter(landed for _, landed in landings.elements())
        print(f"\nkills by where they landed: {dict(totals)}", file=sys.stderr)
        self.assertGreaterEqual(totals["back"] + totals["forward"], RUNS / 2)
        for name in WRITES:
            self.assertTrue(landings[name, "back"] and landings[name, "forward"], landings)

    def test_a_write_killed_as_it_begins_leaves_nothing_after_the_next(self) -> None:
        write = WRITES["append with a used id"]
        for further in range(4):
            with self.subTest(steps=further):
                with self.stopped(write, lambda: self.staging("*"), further) as process:
                    process.kill()
                process.communicate()
                self.check_recovery(write, reruns_at_once=True)

    def test_ctrl_c_inside_the_commit_leaves_nothing_to_settle(self) -> None:
        write = WRITES["COPY over itself"]
        for further in range(0, self.count_commit_steps(write)["*.commit"] + 1, 2):
            with self.subTest(steps=further):
                process = self.signal_in_commit(write, "*.commit", further, signal.SIGINT)
                _, errors = process.communicate()
                self.assertIn(process.returncode, (0, 130), errors)
                found = read_rows(self.table)
                self.assert_holds(
                    OLD if found == sorted(OLD) and process.returncode else shift(OLD)
                )

    def test_ctrl_c_before_the_commit_changes_nothing(self) -> None:
        endless = "SELECT value AS id, value % 7 AS k FROM range(1000000000000000)"
        statement = copy(endless, write_mode="overwrite", max_file_rows=1000)
        write = Write(("SET datafusion.runtime.memory_limit = '64M'", statement), list)
        for self.engine in ENGINES:
            with self.subTest(engine=self.engine):
                with self.stopped(write, self.has_staged_files_only) as process:
                    process.send_signal(signal.SIGINT)
                self.finish(process, code=130)
                self.assertEqual(snapshot(self.table), snapshot(self.original))
                self.assert_holds(OLD)

    def assert_every_reader_sees(self, expected: Rows) -> None:
        seen = {
            "DataFusion, declared": self.query_rows(declare(), "SELECT * FROM t"),
            "DataFusion, inferred": self.query_rows(infer(), "SELECT * FROM t"),
        }
        for name, read in READERS.items():
            table = read(self.table, ["k"])
            seen[name] = sorted((row["id"], int(row["k"])) for row in table.to_pylist())
        self.assertEqual(seen, dict.fromkeys(seen, sorted(expected)))

    def test_readers_see_the_old_rows_during_a_write_and_after_a_kill(self) -> None:
        for self.engine in ENGINES:
            for name in ("append", "INSERT OVERWRITE of itself"):
                with self.subTest(engine=self.engine, write=name):
                    with self.stopped(WRITES[name], self.has_staged_files_only) as process:
                        self.assert_every_reader_sees(OLD)
                        process.kill()
                    self.finish(process, code=-signal.SIGKILL)
                    self.assert_every_reader_sees(OLD)
