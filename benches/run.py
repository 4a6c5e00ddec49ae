#!/usr/bin/env python3
"""Times partitioned Parquet writes: this sink, and whichever of its peers are installed.

Each engine runs in a process of its own, and its output is checked against the input.

    python3 benches/run.py emb li-7 --scale 0.05
    python3 benches/run.py shapes --rows 1000 --engines auto,rust,python,datafusion
    python3 benches/run.py emb --engines gpu,polars --set gpu.memory_limit=1GiB --metrics
"""

import argparse
import json
import sys
import tempfile
from dataclasses import asdict
from pathlib import Path

from harness import check, datasets, engines, report
from harness.arguments import add_runner_arguments, add_shared_arguments, count, positive
from harness.engines import ENGINES, IN_RUNNER, OURS, Runner
from harness.job import Job
from harness.measure import Result, measure
from harness.peers import PACKAGE
from harness.system import CORES, BenchError, remove_tree
from harness.workloads import SHAPES, WORKLOADS


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(
        description=__doc__,
        epilog=report.LEGEND,
        formatter_class=argparse.RawDescriptionHelpFormatter,
    )
    add = parser.add_argument
    add(
        "workloads",
        nargs="+",
        choices=[*WORKLOADS, "shapes"],
        metavar="WORKLOAD",
        help=f"{', '.join(WORKLOADS)}; shapes stands for those from {next(iter(SHAPES))} on",
    )
    add("--rows", type=count, help="this many vectors, in place of --scale")
    add("--passes", type=count, default=1, help="read a streamed input this many times over")
    add(
        "--engines",
        type=engine_list,
        default=["auto", *engines.installed_peers()],
        help=f"some of {','.join(ENGINES)} (default: auto and the installed peers)",
    )
    add("--repeat", type=count, default=3, help="runs of each engine, with the cold one (3)")
    add("--peer-repeat", type=count, help="runs of each peer, if not --repeat")
    add("--timeout", type=positive, default=60.0, help="seconds that a peer's run may take (60)")
    add("--no-check", action="store_true", help="do not read the output back")
    add("--metrics", action="store_true", help="print the stage metrics of our engines")
    add("--json", type=Path, metavar="FILE", help="also save every run's figures")
    add("--output-dir", type=Path, help="where the engines write, if not in --dir")
    add_shared_arguments(parser, scale=1.0)
    add_runner_arguments(parser)
    arguments = parser.parse_args()
    arguments.workloads = [
        name for given in arguments.workloads for name in (SHAPES if given == "shapes" else [given])
    ]
    if arguments.rows:
        arguments.scale = arguments.rows / datasets.VECTOR_ROWS
    if arguments.passes > 1 and any(WORKLOADS[w].source != "stream" for w in arguments.workloads):
        parser.error("--passes needs a streamed workload, such as emb-mixed")
    is_on_device = any(WORKLOADS[w].source == "device" for w in arguments.workloads)
    if is_on_device and arguments.engines != [PACKAGE]:
        parser.error(f"emb-device needs --engines {PACKAGE}")
    return arguments


def engine_list(text: str) -> list[str]:
    names = [name.strip().lower() for name in text.split(",")]
    available = [*OURS, *engines.installed_peers()]
    for name in names:
        if name not in available:
            raise argparse.ArgumentTypeError(f"no engine {name!r} here: {', '.join(available)}")
    return names


def run_workload(
    name: str, runner: Runner | None, output: Path, arguments: argparse.Namespace
) -> list[Result]:
    workload = WORKLOADS[name]
    files = datasets.prepare(workload, arguments.scale, arguments.dir)
    paths = [str(file) for file in files] * arguments.passes
    job = Job.of(workload, paths, str(output))
    results = []
    for engine in arguments.engines:
        if runner and engine in IN_RUNNER:
            command = runner.write_command(engine, job)
        else:
            command = engines.peer_command(engine, job, dict(arguments.set))
        result = Result(name, engine)
        if engine in OURS:
            measure(result, command, output, arguments.repeat, timeout=None)
        else:
            repeat = arguments.peer_repeat or arguments.repeat
            measure(result, command, output, repeat, arguments.timeout)
        if not (result.problem or arguments.no_check):
            expected = check.expected_digest(workload, files, arguments.passes)
            try:
                for write in job.writes():
                    check.check_output(workload, Path(write.output), expected)
                result.checked = True
            except BenchError as difference:
                result.problem = f"wrong: {difference}"
        remove_tree(output)
        # As it goes, so that a run that is cut short has said something.
        times = " ".join(f"{run.seconds:.3f}" for run in result.runs)
        print(f"{name} {engine}: {times} {result.problem or ''}", file=sys.stderr)
        results.append(result)
    return results


def main() -> int:
    arguments = parse_arguments()
    runner = None
    if any(engine in IN_RUNNER for engine in arguments.engines):
        program = engines.find_runner(arguments.runner, arguments.profile)
        runner = Runner(program, dict(arguments.set), arguments.memory_limit)

    outputs = (arguments.output_dir or arguments.dir).resolve()
    outputs.mkdir(parents=True, exist_ok=True)
    everything: list[Result] = []
    for name in arguments.workloads:
        with tempfile.TemporaryDirectory(prefix="output-", dir=outputs) as scratch:
            results = run_workload(name, runner, Path(scratch, name), arguments)
        print(f"\n{name}, scale {arguments.scale * arguments.passes:g}, {CORES} cores\n")
        print(report.table(results), end="\n\n", flush=True)
        if arguments.metrics:
            print(*filter(None, map(report.metrics, results)), sep="\n", flush=True)
        everything += results
        if arguments.json:
            arguments.json.write_text(json.dumps([asdict(r) for r in everything], indent=1))
    return int(any(result.problem for result in everything if result.engine in OURS))


if __name__ == "__main__":
    try:
        sys.exit(main())
    except (BenchError, OSError) as error:
        sys.exit(f"error: {error}")
