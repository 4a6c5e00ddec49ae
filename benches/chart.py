#!/usr/bin/env python3
"""Draws docs/speed.svg from the GPU engine's table in docs/benchmarks.md. Needs matplotlib."""

import matplotlib.pyplot as plt

from harness.system import REPOSITORY

DOCS = REPOSITORY / "docs"
BAR = 0.4


def read_table() -> list[dict[str, str]]:
    section = (DOCS / "benchmarks.md").read_text().split("## The GPU engine")[1].split("\n#")[0]
    lines = (line.strip("|").split("|") for line in section.splitlines() if line.startswith("|"))
    names, _, *rows = ([cell.strip(" *") for cell in line] for line in lines)
    return [dict(zip(names, row, strict=True)) for row in rows]


def main() -> None:
    rows = read_table()
    plt.rcParams.update({"svg.fonttype": "none", "svg.hashsalt": "speed"})
    figure, axes = plt.subplots(figsize=(8, 5), layout="constrained")
    for shift, column, note, name, color in [
        (-BAR / 2, "Seconds", "Ratio", "datafusion-gpu-sink", "#1b6ca8"),
        (BAR / 2, "Its seconds", "Peer", "the fastest peer", "#b0b7bf"),
    ]:
        places = [number + shift for number in range(len(rows))]
        bars = axes.barh(places, [float(row[column]) for row in rows], BAR, color=color, label=name)
        axes.bar_label(bars, [f"{row[column]}  {row[note]}" for row in rows], padding=3, size=8)
    axes.set_yticks(range(len(rows)), [row["Workload"] for row in rows])
    axes.set_xlabel("seconds on an H200 with 16 cores; shorter is better")
    axes.invert_yaxis()
    axes.margins(x=0.15)
    axes.spines[["top", "right"]].set_visible(False)
    axes.legend(frameon=False)
    figure.savefig(DOCS / "speed.svg", metadata={"Date": None, "Creator": None})


if __name__ == "__main__":
    main()
