"""Matplotlib figures as inline SVG, in which text stays text."""

import io
import math
import warnings
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from datetime import UTC
from functools import wraps
from typing import Any, ParamSpec
from xml.etree import ElementTree

import matplotlib.style
from markupsafe import Markup
from matplotlib.axes import Axes
from matplotlib.axis import Axis
from matplotlib.backends.backend_svg import FigureCanvasSVG
from matplotlib.dates import AutoDateLocator, ConciseDateFormatter
from matplotlib.figure import Figure
from matplotlib.font_manager import FontProperties
from matplotlib.textpath import text_to_path
from matplotlib.transforms import Bbox

from peer.report import wording

Arguments = ParamSpec("Arguments")

# Okabe and Ito's colours, which colour-blind readers can tell apart. None is the only cue.
BLUE, SKY, RED, ORANGE, GREEN, PINK = (
    "#0072b2",
    "#8ccbf0",
    "#c24e00",
    "#e69f00",
    "#009e73",
    "#cc79a7",
)
INK, MUTED, GREY, FAINT = "#1b2430", "#55606e", "#98a2ae", "#e6e9ed"
MOST_ROWS = 10  # sellers that a chart names; the tables have them all

# Narrow enough for a phone. A wider page sets two charts side by side.
_WIDTH_INCHES = 4.8
_LABEL_POINTS = 88
_STYLE: dict[str, Any] = {
    "svg.fonttype": "none",
    "text.parse_math": False,
    "font.size": 10.5,
    "text.color": INK,
    "axes.labelcolor": MUTED,
    "axes.edgecolor": GREY,
    "axes.spines.top": False,
    "axes.spines.right": False,
    "axes.axisbelow": True,
    "axes.titlelocation": "left",
    "axes.titlesize": 10.5,
    "axes.titlecolor": MUTED,
    "axes.formatter.useoffset": False,
    "xtick.color": GREY,
    "ytick.color": GREY,
    "xtick.labelcolor": MUTED,
    "ytick.labelcolor": MUTED,
    "lines.markersize": 7,
    "grid.color": FAINT,
    "legend.frameon": False,
    "legend.fontsize": 10,
    "legend.handletextpad": 0.4,
    "legend.handlelength": 1.4,
    "legend.columnspacing": 1.2,
    "savefig.transparent": True,
}
_LABEL_OFFSETS = [
    (reach * math.cos(turn * math.tau / 12), reach * math.sin(turn * math.tau / 12))
    for reach in (8, 22, 38, 56)
    for turn in (0, 6, 3, 9, 1, 11, 5, 7, 2, 10, 4, 8)
]


@dataclass(frozen=True)
class Chart:
    svg: Markup
    description: str


def chart(draw: Callable[Arguments, tuple[Figure, str]]) -> Callable[Arguments, Chart]:
    """Wrap a function that returns a figure, and the words that stand in for it."""

    @wraps(draw)
    def drawn(*args: Arguments.args, **kwargs: Arguments.kwargs) -> Chart:
        with _styled(draw.__name__):
            figure, description = draw(*args, **kwargs)
            return Chart(_inline(figure, draw.__name__), description)

    return drawn


@contextmanager
def _styled(name: str) -> Iterator[None]:
    # "default" shuts out the user's matplotlibrc, which could send peers' names through LaTeX.
    styles = ["default", _STYLE | {"svg.hashsalt": name}]
    with matplotlib.style.context(styles), warnings.catch_warnings():  # type: ignore[arg-type]
        warnings.filterwarnings("ignore", "Glyph .* missing|Matplotlib currently does not support")
        yield  # the browser draws the text, with its own fonts


def _inline(figure: Figure, name: str) -> Markup:
    buffer = io.BytesIO()
    figure.savefig(buffer, format="svg")
    root = ElementTree.fromstring(buffer.getvalue())
    for element in root.iter():
        element.tag = element.tag.rpartition("}")[2]
        element.attrib = {key.rpartition("}")[2]: value for key, value in element.items()}
        if element.tag == "g":
            element.attrib.pop("id", None)  # they repeat from one chart to the next
    root[:] = [child for child in root if child.tag != "metadata"]
    root.attrib = {"viewBox": root.attrib["viewBox"], "class": name, "aria-hidden": "true"}
    return Markup(ElementTree.tostring(root, encoding="unicode"))


def blank(height: float) -> Figure:
    figure = Figure((_WIDTH_INCHES, height), dpi=72, layout="constrained")
    FigureCanvasSVG(figure)
    return figure


def label(name: str) -> str:
    """A name that fits a chart. A long one keeps its ends, which tell most names apart."""
    short = name = wording.printable(name)
    kept = min(len(name) // 2, _LABEL_POINTS // 8)
    while kept and _width(short) > _LABEL_POINTS:
        short, kept = f"{name[:kept]}…{name[-kept:]}", kept - 1
    # The marks keep a right-to-left name from moving its neighbours, and a legend from skipping
    # a name that starts with an underscore.
    return f"\N{LEFT-TO-RIGHT MARK}{short}\N{LEFT-TO-RIGHT MARK}"


def _width(text: str) -> float:
    return text_to_path.get_text_width_height_descent(text, FontProperties(), ismath=False)[0]


def as_percent(axis: Axis) -> None:
    axis.set_major_formatter(lambda share, _: f"{wording.number(round(100 * share, 6) + 0)}%")


def legend(figure: Figure, columns: int = 3) -> None:
    figure.legend(loc="outside upper left", ncols=columns, borderaxespad=0, borderpad=0.2)


def bars(
    names: Sequence[str], parts: Mapping[str, tuple[Sequence[float], Any]], ends: Sequence[str]
) -> Figure:
    """Horizontal bars of stacked `parts`, each with its colour, and a text at each bar's end."""
    figure = blank(0.25 + 0.36 * len(names) + 0.3 * (len(parts) > 1))
    axes, places, left = figure.subplots(), range(len(names)), [0.0] * len(names)
    for part, (values, colour) in parts.items():
        axes.barh(places, values, 0.66, left, color=colour, label=part)
        left = [start + value for start, value in zip(left, values, strict=True)]
    for place, end, text in zip(places, left, ends, strict=True):
        axes.annotate(text, (end, place), (5, 0), textcoords="offset points", va="center")
    axes.set_yticks(places, names, color=INK)
    axes.set(xticks=[], xlim=(0, max(left) or 1), ylim=(len(names) - 0.5, -0.5))
    axes.tick_params(length=0, pad=6)
    axes.spines.bottom.set_visible(False)
    if len(parts) > 1:
        legend(figure, len(parts))
    return figure


def name_points(
    figure: Figure, named: Sequence[tuple[str, float, float]], points: Sequence[tuple[float, float]]
) -> None:
    """Set each name in the nearest free place by its point, or leave it out if there is none."""
    (axes,) = figure.axes
    figure.draw_without_rendering()
    figure.set_layout_engine("none")
    taken = [Bbox([at - 4, at + 4]) for at in axes.transData.transform(points)]
    for name, x, y in named:
        note = axes.text(x, y, label(name), size=9.5)
        width, height = note.get_window_extent().size
        note.remove()
        across, up = axes.transData.transform((x, y))
        for dx, dy in _LABEL_OFFSETS:
            side = 0 if abs(dx) < 1 else math.copysign(1, dx)
            dy += 0 if side else math.copysign(height / 2, dy)
            left = across + dx + (side - 1) * width / 2
            box = Bbox.from_bounds(left, up + dy - height / 2, width, height)
            if all(axes.bbox.contains(*at) for at in box.get_points()) and not box.count_overlaps(
                taken
            ):
                taken.append(box.padded(1))
                line = {"arrowstyle": "-", "color": GREY, "lw": 0.6, "shrinkB": 4}
                axes.annotate(
                    label(name),
                    (x, y),
                    (dx, dy),
                    textcoords="offset points",
                    size=9.5,
                    ha={-1: "right", 0: "center", 1: "left"}[int(side)],
                    va="center",
                    arrowprops=line if math.hypot(dx, dy) > 16 else None,
                )
                break


def against_time(*panels: Axes) -> None:
    locator = AutoDateLocator(UTC, minticks=2, maxticks=6)  # type: ignore[no-untyped-call]
    formatter = ConciseDateFormatter(locator, UTC)  # type: ignore[no-untyped-call]
    panels[-1].xaxis.set(major_locator=locator, major_formatter=formatter)
    for axes in panels:
        axes.grid(axis="y")
        axes.locator_params(axis="y", nbins=4, steps=[1, 2, 5, 10])
