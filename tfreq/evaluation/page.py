"""Renders report sections as one self-contained HTML page."""

import base64
import importlib.resources
import io
from collections.abc import Sequence

import jinja2
import numpy as np

from tfreq.evaluation.sections import Chart, Section

COLORS = ["#2563eb", "#ea580c", "#059669", "#9333ea", "#64748b", "#db2777", "#ca8a04"]
STYLE = {
    "axes.prop_cycle": f"cycler(color={COLORS})",
    "axes.spines.right": False,
    "axes.spines.top": False,
    "font.size": 9,
    "legend.frameon": False,
    "svg.fonttype": "none",
    "text.parse_math": False,
}


def render_page(title: str, sections: Sequence[Section]) -> str:
    """Returns the HTML of a page with `sections`. All text is escaped, and charts are inlined."""
    source = importlib.resources.files(__package__).joinpath("page.html").read_text("utf-8")
    template = jinja2.Environment(autoescape=True).from_string(source)
    return template.render(title=title, sections=sections, render_chart=_render_chart)


def _render_chart(chart: Chart) -> str:
    """Draws `chart` as an SVG image, and returns it as a data URL."""
    import matplotlib  # here, because it is slow to import and most commands draw nothing
    from matplotlib.figure import Figure

    with matplotlib.rc_context(STYLE):  # type: ignore[arg-type]
        figure = Figure(figsize=(4.4, 2.7))
        axes = figure.add_axes((0.15, 0.18, 0.82, 0.78), xlabel=chart.x_label, ylabel=chart.y_label)
        for name, series in chart.series.items():
            if chart.kind == "bar":
                axes.bar(series.x, series.y, 0.6, yerr=series.margin, capsize=3, label=name)
                continue
            style = ".-" if len(series.x) < 15 else "-"
            (line,) = axes.plot(series.x, series.y, style, label=name)
            if series.margin is not None:
                lower = np.subtract(series.y, series.margin)
                upper = np.add(series.y, series.margin)
                axes.fill_between(series.x, lower, upper, color=line.get_color(), alpha=0.15, lw=0)
        if all(np.asarray(series.x).dtype.kind == "i" for series in chart.series.values()):
            axes.locator_params("x", integer=True)
        if len(chart.series) > 1:
            axes.legend()
        buffer = io.BytesIO()
        figure.savefig(buffer, format="svg", metadata={"Date": None})
    return "data:image/svg+xml;base64," + base64.b64encode(buffer.getvalue()).decode()
