"""Tables for the terminal, and a self-contained HTML page of tables and plots."""

import base64
import io
import warnings
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from html import escape
from importlib.util import find_spec
from pathlib import Path

from epp.core.errors import SetupError

NO_PLOTS = "There are no plots because matplotlib is missing. Install the `plots` extra to get them."
_STYLE = """
body { font: 15px/1.5 system-ui, sans-serif; max-width: 76rem; margin: 2rem auto; padding: 0 1rem }
table { border-collapse: collapse; font-variant-numeric: tabular-nums; display: block; overflow-x: auto }
th, td { padding: .25rem .7rem; text-align: right; white-space: nowrap; border-bottom: 1px solid #ddd }
th:first-child, td:first-child { text-align: left }
img { width: 37rem; max-width: 100%; margin-top: 1.5rem }
"""


@dataclass(frozen=True, slots=True)
class Table:
    title: str
    header: Sequence[str]
    rows: Sequence[Sequence[str]]


@dataclass(frozen=True, slots=True)
class Plot:
    title: str
    x_label: str
    y_label: str
    lines: Mapping[str, tuple[Sequence[float], Sequence[float]]]
    """Each line's x and y values, by name. The first is drawn boldest."""
    log_x: bool = False
    log_y: bool = False


def seconds(value: float | None) -> str:
    if value is None:
        return "-"
    return f"{value * 1000:.3g} ms" if value < 0.9995 else f"{value:.{2 if value < 10 else 1}f} s"


def percent(value: float | None) -> str:
    return "-" if value is None else f"{value:.1%}"


def print_table(table: Table) -> None:
    """Plain columns that are never cut short, however narrow the terminal or the pipe."""
    rows = [table.header, *table.rows]
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    print(table.title, end="\n\n")
    for first, *rest in rows:
        print(first.ljust(widths[0]), *map(str.rjust, rest, widths[1:]), sep="  ")
    print()


def write_html(
    path: Path, title: str, notes: Sequence[str], tables: Sequence[Table], plots: Sequence[Plot]
) -> bool:
    """Returns False if the plots had to be left out."""
    drawable = find_spec("matplotlib") is not None
    page = [
        f'<!doctype html><html lang="en"><meta charset="utf-8"><title>{escape(title)}</title>',
        f'<meta name="viewport" content="width=device-width"><style>{_STYLE}</style><h1>{escape(title)}</h1>',
        *(f"<p>{escape(note)}</p>" for note in notes),
        *map(_table, tables),
        *(map(_image, plots) if drawable else [f"<p>{escape(NO_PLOTS)}</p>"]),
    ]
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text("\n".join(page) + "\n</html>\n", encoding="utf-8", errors="replace")
    except OSError as error:
        raise SetupError(f"cannot write the report {path}: {error.strerror}; choose another path") from None
    return drawable


def _table(table: Table) -> str:
    def row(tag: str, cells: Sequence[str]) -> str:
        return "<tr>" + "".join(f"<{tag}>{escape(cell)}</{tag}>" for cell in cells) + "</tr>\n"

    body = "".join(row("td", cells) for cells in table.rows)
    return f"<h2>{escape(table.title)}</h2>\n<table>\n{row('th', table.header)}{body}</table>"


def _image(plot: Plot) -> str:
    from matplotlib import rc_context
    from matplotlib.figure import Figure
    from matplotlib.ticker import LogLocator

    # Names come from users: a dollar sign is not mathematics, and the browser has the glyphs that we lack.
    settings = {"text.parse_math": False, "svg.fonttype": "none", "svg.hashsalt": "epp"}
    with rc_context(settings), warnings.catch_warnings(action="ignore"):
        figure = Figure(figsize=(6.4, 4), layout="constrained")
        axes = figure.subplots()
        drawn = [
            axes.plot(xs, ys, marker="o" if len(xs) < 30 else "", ms=4, lw=1.3 if i else 2.6, zorder=99 - i)[
                0
            ]
            for i, (xs, ys) in enumerate(plot.lines.values())
        ]
        axes.set(title=plot.title, xlabel=plot.x_label, ylabel=plot.y_label)
        for log, scale, axis in (
            (plot.log_x, axes.set_xscale, axes.xaxis),
            (plot.log_y, axes.set_yscale, axes.yaxis),
        ):
            if log:
                scale("log")
                low, high = axis.get_view_interval()
                axis.set_major_locator(LogLocator(subs=(1, 2, 5) if high < 1000 * low else (1,)))
                axis.set_major_formatter("{x:g}")
                axis.set_minor_formatter("{x:g}" if high < 5 * low else "")
        axes.grid(alpha=0.3)
        figure.legend(drawn, list(plot.lines), loc="outside right center", fontsize=9, frameon=False)
        figure.savefig(svg := io.BytesIO(), format="svg", metadata={"Date": None})
    data = base64.b64encode(svg.getvalue()).decode()
    return f'<img alt="{escape(plot.title)}" src="data:image/svg+xml;base64,{data}">'
