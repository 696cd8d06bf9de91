"""The report's pictures, as Matplotlib figures."""

from collections.abc import Mapping, Sequence
from typing import Any

from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.ticker import MaxNLocator

from storyvae.evaluation.results import Result
from storyvae.metrics.repetition import POSITIONS

Log = Sequence[Mapping[str, Any]]  # The lines of a metrics.jsonl.


def _style(i: int) -> dict[str, Any]:
    return {"color": f"C{i % 10}", "marker": "os^Dv"[i % 5 if i < 10 else (i + 1) % 5]}


def _panels(count: int, height: float = 3.6) -> tuple[Figure, list[Axes]]:
    figure = Figure(figsize=(11, height), layout="constrained")
    return figure, list(figure.subplots(1, count, squeeze=False)[0])


def _finish(figure: Figure, handles: Sequence[Any], names: Sequence[str]) -> Figure:
    for axes in figure.axes:
        axes.spines[["top", "right"]].set_visible(False)
    legend = figure.legend(handles, names, loc="outside lower center", ncols=4, frameon=False)
    for text in legend.get_texts():
        text.set_parse_math(False)
    return figure


def repetition(results: Sequence[Result]) -> Figure:
    """As Plan-CVAE's figure 3: curves by sentence, and bars for whole stories."""
    figure = Figure(figsize=(11, 4), layout="constrained")
    panels = figure.subplots(1, 4, width_ratios=(3, 2, 3, 2))
    handles: list[Any] = []
    for kind, curves, bars in zip(("inter", "intra"), panels[::2], panels[1::2], strict=True):
        key, handles = f"{kind}_repetition", []
        for i, result in enumerate(results):
            places = [n for n in range(1, POSITIONS + 1) if f"{key}_{n}" in result.scores]
            handles += curves.plot(
                places, [result.scores[f"{key}_{n}"] for n in places], **_style(i)
            )
            bars.bar(i, result.scores[key], yerr=result.margin(key), color=_style(i)["color"])
        curves.set(
            title=f"{kind.title()}-story repetition", xlabel="sentence", ylabel="% of trigrams"
        )
        curves.set_ylim(bottom=0)
        curves.xaxis.set_major_locator(MaxNLocator(integer=True))
        bars.set(title="whole stories", xticks=[])
    return _finish(figure, handles, [result.name for result in results])


def trade_off(results: Sequence[Result], papers: Sequence[Result]) -> Figure:
    """BLEU against distinct. The papers' points are grey."""
    figure, panels = _panels(2, 5)
    handles: list[Any] = []
    for axes, n in zip(panels, (2, 4), strict=True):
        x, y = f"distinct_{n}", f"bleu_{n}"
        for paper in (paper for paper in papers if y in paper.scores):
            point, source = (paper.scores[x], paper.scores[y]), paper.name.partition(" ")[0]
            axes.plot(*point, ".", color="0.6")
            label = f"{paper.name.partition(': ')[2]} ({source})"
            axes.annotate(label, point, (3, 2), textcoords="offset points", size=7, color="0.4")
        handles = [
            axes.errorbar(r.scores[x], r.scores[y], r.margin(y), r.margin(x), ls="", **_style(i))
            for i, r in enumerate(results)
        ]
        axes.set(xlabel=f"distinct-{n}", ylabel=f"BLEU-{n}")
    return _finish(figure, handles, [result.name for result in results])


def training(logs: Mapping[str, Log]) -> Figure:
    curves = {
        "reconstruction": "Training reconstruction, nats a sentence",
        "kl": "Training KL, nats a sentence",
        "valid_perplexity": "Validation perplexity (bound)",
    }
    figure, panels = _panels(len(curves))
    handles: list[Any] = []
    for axes, (key, title) in zip(panels, curves.items(), strict=True):
        handles = []
        for i, log in enumerate(logs.values()):
            rows = [row for row in log if row.get(key) is not None]
            style = _style(i)
            style["markersize"] = 4 if len(rows) < 30 else 0
            handles += axes.plot(
                [row["epoch"] for row in rows], [row[key] for row in rows], **style
            )
        axes.set(title=title, xlabel="epoch")
    return _finish(figure, handles, list(logs))
