"""Signals, threads, forks, logs and the terminal."""

import io
import itertools
import os
import signal
import subprocess
import sys
import threading
import time
from contextlib import redirect_stderr

import pyarrow as pa

from datafusion_gpu_sink import sql, write_dataset
from support import PackageTest, arrays, as_table

ENDLESS = """
    COPY (SELECT value AS v, value % 3 AS k FROM range(1000000000000))
    TO '{}/' STORED AS PARQUET PARTITIONED BY (k)
"""


def stream_of(batches):
    return pa.RecordBatchReader.from_batches(as_table(arrays()).schema, batches)


class ProcessTest(PackageTest):
    def interrupt_once_staged(self):
        """From a Python thread, which could not run if the write held the GIL."""

        def interrupt():
            while not list(self.directory.glob(".out.staging/*.owner")):
                time.sleep(0.01)
            os.kill(os.getpid(), signal.SIGINT)

        signal.signal(signal.SIGINT, signal.default_int_handler)
        threading.Thread(target=interrupt, daemon=True).start()

    def test_ctrl_c_stops_a_statement_and_cleans_up(self):
        self.interrupt_once_staged()
        with self.assertRaises(KeyboardInterrupt):
            sql(ENDLESS.format(self.out), engine="cpu")
        self.assert_empty()

    def test_ctrl_c_stops_a_stream_and_cleans_up(self):
        (batch,) = as_table(arrays()).to_batches()
        for batches in (itertools.repeat(batch), (batch for _ in itertools.count())):
            self.interrupt_once_staged()
            with self.assertRaises(KeyboardInterrupt):
                write_dataset(stream_of(batches), self.out, "k", engine="cpu")
            self.assert_empty()

    def slow_stream(self, is_enough):
        (batch,) = as_table(arrays(rows=5000)).to_batches()
        while not is_enough():
            time.sleep(0.05)
            yield batch

    def test_progress_is_heard_and_shown(self):
        heard = []
        stream = stream_of(self.slow_stream(lambda: any(it.rows for it in heard)))
        files = write_dataset(stream, self.out, "k", engine="cpu", progress=heard.append)
        self.assertEqual([it.done for it in heard], [False] * (len(heard) - 1) + [True])
        self.assertEqual((heard[-1].rows, heard[-1].files), (sum(f.rows for f in files), 3))

        terminal = io.StringIO()
        terminal.isatty = lambda: True
        with redirect_stderr(terminal):
            write_dataset(
                stream_of(self.slow_stream(terminal.getvalue)), self.out, "k", engine="cpu"
            )
        self.assertRegex(
            terminal.getvalue(), r"\rWriting: [\d,]+ rows, \d+ MiB, 3 files, \d+ s *\n$"
        )

    def run_script(self, script):
        prelude = "import os, numpy as np, datafusion_gpu_sink as sink\n"
        prelude += "data = {'k': np.arange(9) % 3, 'v': np.arange(9)}\n"
        command = [sys.executable, "-W", "ignore", "-c", prelude + script]
        return subprocess.run(
            command, cwd=self.directory, capture_output=True, text=True, timeout=120
        )

    def test_a_forked_child_is_told_and_leaves_its_parent_alone(self):
        result = self.run_script(
            "writer = sink.DatasetWriter('out', 'k')\n"
            "writer.write(data)\n"
            "if os.fork() == 0:\n"
            "    sink.write_dataset(data, 'child', 'k')\n"
            "os.wait()\n"
            "print(len(writer.close()))\n"
        )
        self.assertEqual(result.stdout, "3\n", result.stderr)
        self.assertIn("'spawn'", result.stderr)

    def test_a_writer_that_is_open_at_exit_publishes_nothing(self):
        result = self.run_script("writer = sink.DatasetWriter('out', 'k')\nwriter.write(data)\n")
        self.assertEqual((result.returncode, result.stderr), (0, ""))
        self.assert_empty()

    def test_a_fallback_is_logged(self):
        with self.assertLogs("datafusion_gpu_sink", "WARNING") as logs:
            write_dataset(arrays(), self.out, "k", devices=77, min_input_size=0)
        self.assertIn("no GPU with ordinal 77", logs.output[0])
