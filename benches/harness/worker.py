"""An engine's process: it loads its input, then runs its statement once for each request."""

import json
import resource
import select
import subprocess
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

import psutil

from harness.system import REPOSITORY, BenchError


class TimedOutError(BenchError):
    """A run took longer than it was allowed to."""


@dataclass(frozen=True)
class Run:
    seconds: float
    cpu_seconds: float
    metrics: dict[str, float]


class Worker:
    def __init__(self, child: subprocess.Popen[bytes]) -> None:
        self._child = child
        self.process = psutil.Process(child.pid)
        self._receive(timeout=None)

    def run(self, timeout: float | None = None) -> Run:
        assert self._child.stdin is not None
        cpu_before = self._cpu_seconds()
        self._child.stdin.write(b"\n")
        reply = self._receive(timeout)
        return Run(reply["seconds"], self._cpu_seconds() - cpu_before, reply["metrics"])

    def _cpu_seconds(self) -> float:
        times = self.process.cpu_times()
        return times.user + times.system

    def _receive(self, timeout: float | None) -> Any:
        assert self._child.stdout is not None
        if not select.select([self._child.stdout], [], [], timeout)[0]:
            raise TimedOutError(f"over {timeout:g} s")
        line = self._child.stdout.readline()
        if not line:
            status = self._child.wait()
            raise BenchError(f"killed by signal {-status}" if status < 0 else f"exit code {status}")
        return json.loads(line)


@contextmanager
def start(command: list[str], environment: dict[str, str] | None = None) -> Iterator[Worker]:
    """Yields the worker once its input is loaded. Its messages go to our standard error."""
    # The peers keep a file open for each key.
    _, most_files = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (most_files, most_files))
    pipe = subprocess.PIPE
    directory = REPOSITORY / "benches"
    with subprocess.Popen(
        command, stdin=pipe, stdout=pipe, bufsize=0, cwd=directory, env=environment
    ) as child:
        try:
            yield Worker(child)
        finally:
            # Nothing is left to save, and freeing gigabytes in good order takes time.
            child.kill()
