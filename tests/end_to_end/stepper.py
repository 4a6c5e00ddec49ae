"""Stops a process each time it makes or removes a name below a directory.

A commit of a few files takes a millisecond, which polling would miss. Here Linux itself sends the
SIGSTOP, to every thread that it had at the last stop. A newer thread can run on a little.
"""

import fcntl
import os
import resource
import signal
import struct
from collections.abc import Callable
from contextlib import suppress
from itertools import product
from pathlib import Path
from typing import Self

# The fcntl module has these from Python 3.13.
F_SETOWN_EX, F_OWNER_TID = 15, 0


class Stepper:
    def __init__(self, pid: int, root: Path) -> None:
        self._pid, self._root = pid, root
        # There is a descriptor for each directory and thread.
        _, most_files = resource.getrlimit(resource.RLIMIT_NOFILE)
        resource.setrlimit(resource.RLIMIT_NOFILE, (most_files, most_files))
        self._watched: list[int] = []
        self._is_stopped = False
        self._watch()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        """Lets the process run freely, with any signal that it was sent while stopped."""
        self._unwatch()
        os.kill(self._pid, signal.SIGCONT)

    def step(self) -> bool:
        """Waits for the next change. False if the process has ended instead."""
        if self._is_stopped:
            self._watch()
            os.kill(self._pid, signal.SIGCONT)
        # The exit status stays for the process's owner to collect.
        event = os.waitid(os.P_PID, self._pid, os.WSTOPPED | os.WEXITED | os.WNOWAIT)
        self._is_stopped = event.si_code == os.CLD_STOPPED
        return self._is_stopped

    def run_until(self, reached: Callable[[], object]) -> bool:
        while self.step():
            if reached():
                return True
        return False

    def _watch(self) -> None:
        self._unwatch()
        threads = [int(task.name) for task in Path(f"/proc/{self._pid}/task").iterdir()]
        for (directory, _, _), thread in product(os.walk(self._root), threads):
            descriptor = os.open(directory, os.O_RDONLY)
            self._watched.append(descriptor)
            fcntl.fcntl(descriptor, fcntl.F_SETSIG, signal.SIGSTOP)
            # A thread that has ended needs no signal.
            with suppress(ProcessLookupError):
                fcntl.fcntl(descriptor, F_SETOWN_EX, struct.pack("ii", F_OWNER_TID, thread))
                fcntl.fcntl(descriptor, fcntl.F_NOTIFY, fcntl.DN_CREATE | fcntl.DN_DELETE)

    def _unwatch(self) -> None:
        while self._watched:
            os.close(self._watched.pop())
