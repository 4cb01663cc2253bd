"""Draw the README's plot from the file that `python -m benchmarks.overhead --json FILE` saves."""

import argparse
import json
from pathlib import Path
from typing import Any

import matplotlib
from matplotlib.axes import Axes
from matplotlib.figure import Figure

from benchmarks.timing import MODES, OURS

# Mid-tones on no background, so that one file serves light and dark pages.
INK, BLUE = "#76808c", "#2f81f7"
TICKS = {1e2: "100 ns", 1e3: "1 µs", 1e4: "10 µs", 1e5: "100 µs", 1e6: "1 ms", 1e7: "10 ms"}
STYLE = {
    "svg.fonttype": "none",
    "svg.hashsalt": "degrade",
    "font.size": 10,
    "font.sans-serif": ["Helvetica", "Arial", "DejaVu Sans"],
    "text.color": INK,
    "xtick.color": INK,
    "ytick.color": INK,
    "xtick.labelsize": 8.5,
}


def _panel(axes: Axes, mode: str, rows: list[dict[str, Any]], titles: list[str]) -> None:
    places = [titles.index(row["title"]) for row in rows]
    ours, theirs = [row["ns"][OURS] for row in rows], [row["ns"][row["peer"]] for row in rows]
    axes.hlines(places, ours, theirs, color=INK, linewidth=1)
    axes.plot(theirs, places, "D", color=INK, markersize=5, label="the fastest peer for that row")
    axes.plot(ours, places, "o", color=BLUE, markersize=7, label=OURS)
    for place, our, their in zip(places, ours, theirs, strict=True):
        ahead = our <= their
        words = f"{max(our, their) / min(our, their):.1f}× {'less' if ahead else 'more'}"
        axes.text(1.02, place, words, transform=axes.get_yaxis_transform(), va="center", color=BLUE if ahead else INK)
    axes.set_xscale("log")
    axes.set_xticks(list(TICKS), list(TICKS.values()))
    axes.minorticks_off()
    axes.set_title(mode.capitalize(), loc="left", fontsize=10, fontweight="bold")
    axes.grid(axis="x", color=INK, alpha=0.2)
    axes.tick_params(length=0, pad=6)
    axes.set_frame_on(False)


def draw(rows: list[dict[str, Any]], output: Path) -> None:
    titles = list(dict.fromkeys(row["title"] for row in rows))
    with matplotlib.rc_context(STYLE):
        figure = Figure(figsize=(11.5, 1.3 + 0.3 * len(titles)), layout="constrained")
        panels = figure.subplots(1, len(MODES), sharex=True, sharey=True)
        for axes, mode in zip(panels, MODES, strict=True):
            _panel(axes, mode, [row for row in rows if row["mode"] == mode], titles)
        panels[0].set_yticks(range(len(titles)), titles)
        panels[0].set_ylim(len(titles) - 0.5, -0.5)
        figure.suptitle("Time added to each call (log scale; further left is better)", fontsize=11)
        figure.legend(*panels[0].get_legend_handles_labels(), loc="outside lower center", ncols=2, frameon=False)
        figure.savefig(output, transparent=True, metadata={"Date": None, "Creator": None})


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("json", type=Path)
    parser.add_argument("output", type=Path, nargs="?", default=Path(__file__).parent.parent / "docs" / "overhead.svg")
    args = parser.parse_args()
    draw(json.loads(args.json.read_text())["rows"], args.output)


if __name__ == "__main__":
    main()
