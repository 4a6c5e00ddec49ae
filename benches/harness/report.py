"""The results of one workload, as a Markdown table."""

from harness.engines import OURS
from harness.measure import Result

LEGEND = """\
time: the statement, best run. cold: its first run. ratio: the fastest correct peer's time over this
one. cpu: user and system time of the best run. host: peak resident memory above the loaded input.
device: peak by our counter. driver: peak by NVML, of which idle (the context) outlasts the run."""


def table(results: list[Result]) -> str:
    peers = [r.best.seconds for r in results if r.best and not r.problem and r.engine not in OURS]
    return markdown([_cells(result, min(peers, default=None)) for result in results])


def markdown(rows: list[dict[str, str]]) -> str:
    # A column that nothing filled, such as the GPU's on a machine without one, is left out.
    names = [name for name in rows[0] if any(row[name] for row in rows)]
    widths = {name: max(len(name), *(len(row[name]) for row in rows)) for name in names}

    def line(cells: dict[str, str]) -> str:
        padded = (
            cells[name].ljust(width) if name in ("engine", "check") else cells[name].rjust(width)
            for name, width in widths.items()
        )
        return f"| {' | '.join(padded)} |"

    head = {name: name for name in names}
    rule = {name: "-" * width for name, width in widths.items()}
    return "\n".join(map(line, [head, rule, *rows]))


def metrics(result: Result) -> str | None:
    """The stage metrics of the best run, on one line."""
    if result.best is None or not result.best.metrics:
        return None
    values = (
        f"{name}={value:.3f}s" if isinstance(value, float) else f"{name}={value:,}"
        for name, value in result.best.metrics.items()
    )
    return f"{result.engine}: {'  '.join(values)}"


def _cells(result: Result, fastest_peer: float | None) -> dict[str, str]:
    best = result.best
    ratio = fastest_peer / best.seconds if best and fastest_peer and not result.problem else None
    device = max((run.metrics.get("peak_device_memory", 0) for run in result.runs), default=0)
    return {
        "engine": result.engine,
        "time s": f"{best.seconds:.3f}" if best else "",
        "cold s": f"{result.runs[0].seconds:.3f}" if best else "",
        "ratio": f"{ratio:.2f}x" if ratio else "",
        "cpu s": f"{best.cpu_seconds:.2f}" if best else "",
        "host MiB": _mebibytes(result.host_bytes),
        "device MiB": _mebibytes(device or None),
        "driver MiB": _mebibytes(result.driver_bytes),
        "idle MiB": _mebibytes(result.driver_idle_bytes),
        "files": "" if result.files is None else f"{result.files:,}",
        "stored MiB": _mebibytes(result.stored_bytes, decimals=1),
        "check": result.problem or ("ok" if result.checked else ""),
    }


def _mebibytes(count: float | None, decimals: int = 0) -> str:
    return "" if count is None else f"{count / 2**20:,.{decimals}f}"
