"""Draw the charts of performance.md from its tables: `python docs/charts.py`.

A table that gains from a chart is followed by it, as
`![The axis's label](charts/name.svg "Column; Column")`. Each
cell of those columns that starts with a number is a bar. If the label starts with "Ratio", the
bars grow from 1.
"""

import re
import zlib
from pathlib import Path

import numpy as np
from matplotlib import rc_context
from matplotlib.figure import Figure

DOCS = Path(__file__).parent
CHART = re.compile(r'((?:^\|.*\n)+)\n!\[(.+)\]\((charts/\w+\.svg) "(.+)"\)', re.MULTILINE)
COLOURS = "#3f51b5", "#e69f00", "#56b4e9", "#999999"


def charts():
    """Each chart's file, with its label, the names of its rows and its cells by column."""
    for table, label, path, columns in CHART.findall((DOCS / "performance.md").read_text()):
        lines = re.sub("[`*]", "", table).splitlines()
        header, _, *rows = ([cell.strip() for cell in line.split("|")[1:-1]] for line in lines)
        cells = {
            name: [re.match(r"[\d,.]*", row[header.index(name)])[0] for row in rows]
            for name in columns.split("; ")
        }
        yield DOCS / path, (label, [row[0] for row in rows], cells)


def stamp(contents):
    """Shows that a file is current, whichever version of matplotlib drew it."""
    return f"Drawn from figures {zlib.crc32(repr(contents).encode()):08x}"


def draw(label, names, cells):
    figure = Figure((7.5, 0.9 + len(names) * (0.1 + 0.16 * len(cells))), layout="constrained")
    ax, height, origin = figure.subplots(), 0.8 / len(cells), float(label.startswith("Ratio"))
    for i, (column, texts) in enumerate(cells.items()):
        shown = [text for text in texts if text]
        places = np.flatnonzero([bool(text) for text in texts]) - 0.4 + (i + 0.5) * height
        lengths = [float(text.replace(",", "")) - origin for text in shown]
        bars = ax.barh(places, lengths, height, origin, color=COLOURS[i], label=column)
        ax.bar_label(bars, shown, padding=2, fontsize=8)
    ax.axvline(origin, color="black", linewidth=0.8)
    ax.use_sticky_edges = not origin
    ax.margins(x=0.12)
    ax.set(xlabel=label, yticks=range(len(names)), yticklabels=names, ylim=(len(names) - 0.5, -0.5))
    ax.spines[["top", "left", "right"]].set_visible(False)
    if len(cells) > 1:
        figure.legend(loc="outside upper right", ncols=len(cells), frameon=False)
    return figure


if __name__ == "__main__":
    # Text stays text and ids are fixed, so the files are small and change only with their figures.
    with rc_context({"svg.fonttype": "none", "svg.hashsalt": "", "font.size": 9}):
        for path, contents in charts():
            draw(*contents).savefig(path, metadata={"Date": None, "Description": stamp(contents)})
