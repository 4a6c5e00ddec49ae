"""A scheduler and executors, each a process of its own on loopback."""

import json
import os
import re
import subprocess
import tempfile
import time
import urllib.request
from contextlib import ExitStack
from pathlib import Path

from support import EMULATOR, PROGRAM, TIMEOUT

BALLISTA = PROGRAM.with_name("datafusion-gpu-ballista")
STAGED = re.compile(r"staged (\d+) files: \d+ rows, (\d+) GPU pages, (\d+) CPU pages")


def wait_until(condition):
    deadline = time.monotonic() + TIMEOUT
    while not (outcome := condition()):
        assert time.monotonic() < deadline, "it never came true"
        time.sleep(0.01)
    return outcome


class Cluster(ExitStack):
    """`gpus` says of each executor whether it has the emulator. The scheduler never has."""

    def __init__(self, gpus, environment=os.environ, scheduler_flags=()):
        super().__init__()
        self._directory = Path(self.enter_context(tempfile.TemporaryDirectory()))
        self._environment = {**environment, "RUST_LOG": "datafusion_gpu_sink=info"}
        scheduler = self._start("scheduler", "--port=0", *scheduler_flags, stdout=subprocess.PIPE)
        self.address = scheduler.stdout.readline().split()[-1]
        self.executors = [self._start_executor(number, it) for number, it in enumerate(gpus)]
        wait_until(lambda: len(self.ask("executors")) == len(gpus))

    def _start(self, *arguments, environment=None, **streams):
        environment = self._environment | (environment or {})
        process = subprocess.Popen([BALLISTA, *arguments], env=environment, text=True, **streams)
        self.enter_context(process)
        self.callback(process.kill)
        return process

    def _start_executor(self, number, has_gpu):
        return self._start(
            "executor",
            f"--scheduler={self.address}",
            "--vcores=2",
            f"--work-dir={self._directory}",
            environment={"LD_LIBRARY_PATH": str(EMULATOR)}
            if has_gpu
            else {"CUDA_VISIBLE_DEVICES": ""},
            stderr=self.enter_context((self._directory / f"{number}.log").open("a")),
        )

    def ask(self, path):
        direct = urllib.request.build_opener(urllib.request.ProxyHandler({}))
        with direct.open(f"http://{self.address}/api/{path}", timeout=TIMEOUT) as reply:
            return json.load(reply)

    def write_jobs(self):
        return [job for job in self.ask("jobs") if job["job_name"].startswith("write ")]

    def take_tasks(self):
        """By executor, the files, GPU pages and CPU pages of each task since the last call."""
        tasks = []
        for number in range(len(self.executors)):
            log = self._directory / f"{number}.log"
            tasks.append([tuple(map(int, found)) for found in STAGED.findall(log.read_text())])
            log.write_text("")
        return tasks
