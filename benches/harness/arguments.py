"""The flags that the benchmark scripts share."""

import argparse
import math
import re
from pathlib import Path


def add_shared_arguments(parser: argparse.ArgumentParser, scale: float) -> None:
    add_input_arguments(parser, scale)
    add = parser.add_argument
    add(
        "--set",
        type=setting,
        action="append",
        default=[],
        metavar="OPTION=VALUE",
        help="a gpu.* or datafusion.* option, for our engines and stock DataFusion",
    )
    add("--memory-limit", metavar="SIZE", help="DataFusion's memory pool, for the same engines")


def add_input_arguments(parser: argparse.ArgumentParser, scale: float) -> None:
    add = parser.add_argument
    add("--scale", type=positive, default=scale, help="1 is 2,000,000 vectors or TPC-H scale 10")
    add(
        "--dir",
        type=lambda text: Path(text).resolve(),
        default="/dev/shm/datafusion-gpu-sink-bench",
        help="where inputs are kept between runs (%(default)s)",
    )


def add_runner_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("--runner", type=Path, help="a built runner from benches/, in place of building it")
    add("--profile", default="release", help="the cargo profile of the runner (release)")


def positive(text: str) -> float:
    if not 0 < (value := float(text)) < math.inf:
        raise argparse.ArgumentTypeError(f"{text} is not a positive number")
    return value


def count(text: str) -> int:
    positive(text)
    return int(text)


def setting(text: str) -> tuple[str, str]:
    if not (found := re.fullmatch(r"([\w.]+)=(.*)", text)):
        raise argparse.ArgumentTypeError(f"{text!r} is not like gpu.memory_limit=1GiB")
    return found[1], found[2]
