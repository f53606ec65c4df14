"""Draw the race from the figures that `run.py --json` saved, and print it as a Markdown table."""

import argparse
import json
from pathlib import Path

from matplotlib.figure import Figure
from matplotlib.ticker import ScalarFormatter

# The label, colour and marker of each tool.
TOOLS = {
    "unspool": ("unspool", "#d1495b", "o"),
    "limit": ("Tuned C", "#222222", "|"),
    "enzyme": ("Enzyme", "#00798c", "s"),
    "jax": ("JAX", "#edae49", "D"),
    "drjit": ("Dr.Jit", "#30638e", "^"),
    "quadrants": ("Quadrants", "#8d6a9f", "v"),
    "warp": ("Warp", "#6a994e", "P"),
}


def draw(race, hardware):
    figure = Figure(figsize=(8, 3.8), layout="constrained")
    axes = figure.subplots()
    for tool, (label, colour, marker) in TOOLS.items():
        rows = [row for row, times in enumerate(race.values()) if tool in times]
        milliseconds = [times[tool] * 1e3 for times in race.values() if tool in times]
        size = {"unspool": 110, "limit": 260}.get(tool, 45)
        if rows:
            axes.scatter(milliseconds, rows, size, colour, marker=marker, label=label, zorder=2)
    axes.set(xscale="log", xlabel="milliseconds for value and gradient (less is better)")
    axes.xaxis.set_major_formatter(ScalarFormatter())
    axes.set_yticks(range(len(race)), race)
    axes.invert_yaxis()
    axes.set_title(hardware, loc="left", fontsize=10)
    axes.grid(color="#e4e4e4")
    axes.spines[["top", "right"]].set_visible(False)
    figure.legend(loc="outside right center", frameon=False, labelspacing=1)
    return figure


def table(race):
    yield "| Workload | " + " | ".join(label for label, *_ in TOOLS.values()) + " |"
    yield "|---|" + "---:|" * len(TOOLS)
    for name, times in race.items():
        cells = (f"{times[tool] * 1e3:.1f}" if tool in times else "-" for tool in TOOLS)
        yield f"| {name} | " + " | ".join(cells) + " |"


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("figures", type=Path)
    parser.add_argument("picture", type=Path)
    options = parser.parse_args()
    figures = json.loads(options.figures.read_text())
    draw(figures["race"], figures["hardware"]).savefig(options.picture, dpi=130)
    print(*table(figures["race"]), sep="\n")


if __name__ == "__main__":
    main()
