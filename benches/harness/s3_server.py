"""An S3 server on loopback, for as long as a `with` block lasts."""

import os
import socket
import subprocess
import sys
import tempfile
import time
import uuid
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import boto3
from botocore.config import Config
from botocore.exceptions import BotoCoreError, ClientError

from harness.system import BenchError

ACCESS_KEY = "loopback-access-key"
SECRET_KEY = "loopback-secret-key"
REGION = "us-east-1"
STARTUP_SECONDS = 60


def client_environment(endpoint: str) -> dict[str, str]:
    """Our environment with every S3 setting spelled out, so that no client looks elsewhere."""
    kept = {
        name: value
        for name, value in os.environ.items()
        if not name.startswith("AWS_") and not name.lower().endswith("_proxy")
    }
    return kept | {
        "AWS_ACCESS_KEY_ID": ACCESS_KEY,
        "AWS_SECRET_ACCESS_KEY": SECRET_KEY,
        "AWS_REGION": REGION,
        "AWS_ENDPOINT_URL": endpoint,
        "AWS_ALLOW_HTTP": "true",
        "AWS_EC2_METADATA_DISABLED": "true",
        "AWS_CONFIG_FILE": os.devnull,
        "AWS_SHARED_CREDENTIALS_FILE": os.devnull,
    }


class Bucket:
    """A new bucket."""

    def __init__(self, endpoint: str) -> None:
        self.name = f"bucket-{uuid.uuid4().hex}"
        self.client: Any = boto3.client(
            "s3",
            endpoint_url=endpoint,
            region_name=REGION,
            aws_access_key_id=ACCESS_KEY,
            aws_secret_access_key=SECRET_KEY,
            config=Config(proxies={}, retries={"max_attempts": 0}, defaults_mode="legacy"),
        )
        self.client.create_bucket(Bucket=self.name)

    def sizes(self) -> dict[str, int]:
        pages = self.client.get_paginator("list_objects_v2").paginate(Bucket=self.name)
        return {item["Key"]: item["Size"] for page in pages for item in page.get("Contents", [])}

    def open_uploads(self) -> list[str]:
        uploads = self.client.list_multipart_uploads(Bucket=self.name).get("Uploads", [])
        return [upload["Key"] for upload in uploads]

    def download(self, directory: Path) -> None:
        for key in self.sizes():
            (directory / key).parent.mkdir(parents=True, exist_ok=True)
            stored = self.client.get_object(Bucket=self.name, Key=key)
            (directory / key).write_bytes(stored["Body"].read())

    def empty(self) -> None:
        keys = [{"Key": key} for key in self.sizes()]
        for first in range(0, len(keys), 1000):
            batch = {"Objects": keys[first : first + 1000]}
            self.client.delete_objects(Bucket=self.name, Delete=batch)


@contextmanager
def serve(minio: str | None, directory: Path | None = None) -> Iterator[str]:
    """Yields the endpoint of the program `minio`, or else of moto."""
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        port = probe.getsockname()[1]
    endpoint = f"http://127.0.0.1:{port}"
    environment = client_environment(endpoint) | {
        "MINIO_ROOT_USER": ACCESS_KEY,
        "MINIO_ROOT_PASSWORD": SECRET_KEY,
        "MINIO_BROWSER": "off",
        "MINIO_UPDATE": "off",
        "MINIO_CALLHOME_ENABLE": "off",
    }
    with tempfile.TemporaryDirectory(prefix="s3-", dir=directory) as scratch:
        command = [sys.executable, "-m", "moto.server", "--host=127.0.0.1", f"--port={port}"]
        if minio:
            places = [f"--certs-dir={scratch}/certs", f"{scratch}/data"]
            command = [minio, "server", "--quiet", f"--address=127.0.0.1:{port}", *places]
        log = Path(scratch, "log")
        with (
            log.open("w") as output,
            subprocess.Popen(command, env=environment, stdout=output, stderr=output) as server,
        ):
            try:
                if not _answers(server, endpoint):
                    raise BenchError(f"the S3 server did not start: {log.read_text()}")
                yield endpoint
            finally:
                server.kill()


def _answers(server: subprocess.Popen[bytes], endpoint: str) -> bool:
    deadline = time.monotonic() + STARTUP_SECONDS
    while server.poll() is None and time.monotonic() < deadline:
        try:
            Bucket(endpoint)
        except (BotoCoreError, ClientError):
            time.sleep(0.1)
        else:
            return True
    return False
