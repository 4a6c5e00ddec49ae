"""Writes to a local directory."""

import subprocess
import tempfile
from pathlib import Path

import modes
from modes import NEW, OLD
from support import ENGINES, CliTest, copy, read_rows, select, snapshot

# Over a megabyte that does not compress.
LARGE = "SELECT value AS id, random() AS noise, value % 2 AS k FROM range(150000)"


class LocalTest(modes.ModeTests, CliTest):
    target = "t/"

    def stored_sizes(self) -> dict[str, int]:
        return {str(file): file.stat().st_size for file in self.table.rglob("*.parquet")}

    def test_overwrite_never_follows_a_link_out_of_the_target(self) -> None:
        self.execute(self.write(OLD), copy(select(NEW), "other/"))
        other = self.directory / "other"
        for link, destination in [
            ("k=3", other / "k=3"),
            ("k=2/linked.parquet", next(other.glob("k=2/*"))),
        ]:
            (self.table / link).symlink_to(destination)
            for mode in ("overwrite", "overwrite_partitions"):
                with self.subTest(link=link, mode=mode):
                    statement = self.write(NEW, write_mode=mode)
                    self.assert_refused(statement, f"{link} is a symbolic link")
            (self.table / link).unlink()

    def test_the_target_itself_may_be_a_link(self) -> None:
        self.execute(copy(select(OLD), "real/"))
        self.table.symlink_to("real")
        self.execute(self.write(NEW, write_mode="overwrite"))
        self.assertTrue(self.table.is_symlink())
        self.assertEqual(read_rows(self.directory / "real"), NEW)

    def test_a_file_size_limit_changes_nothing(self) -> None:
        self.execute(self.write(OLD))
        before = snapshot(self.directory)
        limited = ["sh", "-c", 'trap "" XFSZ; ulimit -f 128; exec "$@"', "sh"]
        for self.engine in ENGINES:
            with self.subTest(engine=self.engine):
                process = self.start(launcher=limited)
                self.send(process, copy(LARGE, write_mode="overwrite"))
                self.assertIn("File too large", self.finish(process, code=1)[1])
                self.assertEqual(snapshot(self.directory), before)

    def test_a_full_disk_changes_nothing(self) -> None:
        # The mount is private to the namespace, so the table is copied into it and out again.
        mount = 'mount -t tmpfs -o size=256k tmpfs "$0"'
        inside = (
            f'{mount} && cp -a . "$0" && cd "$0" || exit 99; "$@"; code=$?; '
            'cp -a . "$AFTER"; exit $code'
        )
        disk = self.enterContext(tempfile.TemporaryDirectory())
        unshare = ["unshare", "--map-root-user", "--mount", "sh", "-c"]
        if subprocess.run([*unshare, mount, disk], capture_output=True).returncode:
            self.skipTest("this user may not mount a tmpfs")
        self.execute(self.write(OLD))
        for self.engine in ENGINES:
            for target in ("t/", "new/table/"):
                with self.subTest(engine=self.engine, target=target):
                    after = self.enterContext(tempfile.TemporaryDirectory())
                    self.environment["AFTER"] = after
                    process = self.start(launcher=[*unshare, inside, disk])
                    self.send(process, copy(LARGE, target, write_mode="overwrite"))
                    self.assertIn("No space left on device", self.finish(process, code=1)[1])
                    self.assertEqual(snapshot(Path(after)), snapshot(self.directory))
