"""A comparison as one HTML file that needs nothing else, and runs no script."""

import base64
import io
import json
from collections.abc import Mapping, Sequence
from html import escape

from etils import epath
from matplotlib.figure import Figure

from storyvae.data.readers import Row
from storyvae.errors import UserError
from storyvae.evaluation import plots
from storyvae.evaluation.baselines import comparable
from storyvae.evaluation.results import Result
from storyvae.evaluation.table import Table

_HEAD = """<!doctype html>
<html lang="en">
<meta charset="utf-8">
<meta name="viewport" content="width=device-width, initial-scale=1">
<meta http-equiv="Content-Security-Policy"
  content="default-src 'none'; img-src data:; style-src 'unsafe-inline'">
<title>Story systems compared</title>
<style>
  body { font: 15px/1.45 system-ui, sans-serif; color: #1c1c1c; background: white;
    max-width: 78em; margin: 2em auto; padding: 0 1em }
  img { width: 100% }
  code { overflow-wrap: anywhere }
  .wide { overflow-x: auto }
  table { border-collapse: collapse; width: 100% }
  th, td { padding: .3em .5em; border-bottom: 1px solid #ddd; text-align: left;
    vertical-align: top }
  .scores td { font-variant-numeric: tabular-nums }
  .scores td:first-child { min-width: 13em; font-weight: bold }
  .scores small { display: block; color: #666; white-space: nowrap }
  .stories td { min-width: 15em; overflow-wrap: anywhere }
</style>
<h1>Story systems compared</h1>"""


def read_log(workdir: str) -> plots.Log:
    path = epath.Path(workdir) / "metrics.jsonl"
    if not path.exists():
        raise UserError(f"{workdir} has no metrics.jsonl; give --workdirs folders of `train`.")
    try:
        rows = [json.loads(line) for line in path.read_bytes().splitlines()]
        return sorted(rows, key=lambda row: row["epoch"])
    except (ValueError, KeyError, TypeError, RecursionError):
        raise UserError(f"{path} is damaged; restore it, or leave its workdir out.") from None


def page(table: Table, references: Mapping[str, Row], logs: Mapping[str, plots.Log]) -> str:
    papers = [result for result in table.results if "paper" in result.signature]
    results = [result for result in table.results if "paper" not in result.signature]
    drawn = comparable(papers, results)
    trade_off = _image(plots.trade_off(results, drawn), "BLEU against distinct")
    if len(drawn) < len(papers):
        trade_off += (
            "<p>The papers' points are left out: distinct falls as stories are added, and theirs "
            f"is of about {int(papers[0].signature['stories']):,} stories.</p>"
        )
    sections = {
        "Scores": table.html(),
        "Repetition": _image(plots.repetition(results), "Repeated trigrams by sentence"),
        "BLEU against distinct": trade_off,
        "Training": _image(plots.training(logs), "Training curves") if logs else "",
        "Stories": _stories(results, references),
    }
    body = (f"<h2>{title}</h2>\n{content}" for title, content in sections.items() if content)
    return "\n".join([_HEAD, *body, "</html>\n"])


def _image(figure: Figure, description: str) -> str:
    picture = io.BytesIO()
    figure.savefig(picture, format="svg", metadata={"Date": None})
    data = base64.b64encode(picture.getvalue()).decode()
    return f'<img alt="{description}" src="data:image/svg+xml;base64,{data}">'


def _stories(results: Sequence[Result], references: Mapping[str, Row]) -> str:
    names = ("title", *(result.name for result in results), "reference")
    rows = ["".join(f'<th scope="col">{escape(name)}</th>' for name in names)]
    for row in (references[id_] for id_ in results[0].examples if id_ in references):
        texts = *(result.examples.get(row.id, "") for result in results), " ".join(row.sentences)
        cells = "".join(f"<td>{escape(text)}</td>" for text in texts)
        rows.append(f'<th scope="row">{escape(row.title)}</th>{cells}')
    return (
        "<p>The first titles of the references, unpicked.</p>"
        f'<div class="wide"><table class="stories"><tr>{"</tr><tr>".join(rows)}</tr></table></div>'
    )
