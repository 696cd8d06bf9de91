"""One table of systems, for a terminal, Markdown, CSV, LaTeX or HTML."""

import csv
import html
import io
import re
import statistics
from collections.abc import Callable, Mapping, Sequence
from typing import NamedTuple

from tabulate import tabulate

from storyvae.data.tables import as_text
from storyvae.errors import UserError
from storyvae.evaluation.results import Result
from storyvae.metrics.grams import ORDERS

# The heading of each score. A table has the columns that any of its rows has.
HEADINGS = {
    **{f"bleu_{n}": f"B-{n}" for n in ORDERS},
    **{f"distinct_{n}": f"D-{n}" for n in ORDERS},
    "inter_repetition": "inter",
    "intra_repetition": "intra",
    "repeated_trigrams": "repeated",
    "copied": "copied",
    "keyword_use": "keywords",
    "perplexity": "IW perplexity",
    "text_perplexity": "text perplexity",
    "kl": "KL",
    "title_ranking": "ranking",
    "cloze": "cloze",
    "stand_in_perplexity": "LM perplexity",
    "stand_in_on_title": "on title",
    "length": "length",
    "stories": "stories",
}
# Scores that a table shows only when asked, under their keys.
_OTHER_KEYS = re.compile(
    r"int(er|ra)_repetition_([1-9]|10)|keyword_use_anywhere|reference_length|empty_stories"
    r"|perplexity_bound|unknown_words|active_units|mutual_information(_limit)?|reconstruction_gap"
    r"|recovery_(posterior|prior)|stand_in_title_similarity"
)
_LESS_IS_BETTER = re.compile("repet|repeated|copied|perplexity")
_HAS_BEST = HEADINGS.keys() - {"kl", "length", "stories"}
# Brackets and a star would be read as options of the line break before them.
_LATEX = {mark: "\\" + mark for mark in "{}$&#_%"} | {mark: f"{{{mark}}}" for mark in "[]*"}
_LATEX |= {"<": "$<$", ">": "$>$", "|": "$|$", "±": r"$\pm$", "\\": r"$\backslash$"}
_LATEX |= {"^": r"\^{}", "~": r"\~{}"}


class TableCell(NamedTuple):
    value: float | None
    margin: float | None
    p: float | None
    is_best: bool = False

    @property
    def figure(self) -> str:
        if self.value is None:
            return ""
        return f"{self.value:,}" if isinstance(self.value, int) else f"{self.value:.2f}"

    def marked(self, if_best: str) -> str:
        return if_best.format(self.figure) if self.is_best else self.figure

    @property
    def stars(self) -> str:
        return "" if self.p is None else "*" * ((self.p < 0.05) + (self.p < 0.01))

    @property
    def interval(self) -> str:
        return "" if self.margin is None else f"±{self.margin:.2f}"


def column_keys(columns: Sequence[str]) -> list[str]:
    """The scores that a user names, by heading or by key."""
    known = {x.lower(): key for key, heading in HEADINGS.items() for x in (key, heading)}
    keys = [known.get(name, name) for x in columns if (name := x.strip().lower())]
    if unknown := [key for key in keys if key not in HEADINGS and not _OTHER_KEYS.fullmatch(key)]:
        raise UserError(
            f"--columns has the unknown {unknown[0]!r}; give the key of a number in `storyvae "
            f"evaluate --json`, or one of {', '.join(HEADINGS.values())}."
        )
    return [*dict.fromkeys(keys)]


class Table:
    """The others are tested against the first row. The first `contenders` vie for the bold."""

    def __init__(
        self, results: Sequence[Result], keys: Sequence[str] = (), contenders: int = 0
    ) -> None:
        self.results, first = results, results[0]
        self.keys = keys or [key for key in HEADINGS if any(key in r.scores for r in results)]
        best = {key: _best(results[:contenders], key) for key in self.keys}
        self.headings = [HEADINGS.get(key, key) for key in self.keys]
        self.names = [" ".join(result.name.split()) for result in results]
        self.rows = [
            [
                TableCell(
                    r.scores.get(key),
                    r.margin(key),
                    None if r is first else r.p_value(first, key),
                    r.name in best[key],
                )
                for key in self.keys
            ]
            for r in results
        ]
        self.notes = [
            "B is BLEU and D is distinct. Inter, intra and repeated count repeated trigrams.",
            "± is a 95% interval over titles. It leaves out the variation between training runs.",
            f"One star is p < 0.05 and two p < 0.01, paired against {self.names[0]}, uncorrected.",
        ]
        if any(best.values()):
            self.notes.append("Bold is the best of the systems, whether or not by a real margin.")
        ours = [result for result in results if "paper" not in result.signature]
        for key, heading in zip(self.keys, self.headings, strict=True):
            having = [result for result in ours if key in result.scores]
            if parts := {part for result in having for part in result.unlike(having[0], key)}:
                differing = " and ".join(sorted(parts))
                self.notes.append(f"{heading} does not compare: rows differ in {differing}.")
        if "perplexity" in self.keys:
            self.notes.append(
                "IW is importance-weighted. A model's scores cover the references counted under "
                "scored, and a planner's use oracle keywords, whose cost is included."
            )
        if any(key.startswith("stand_in") for key in self.keys):
            self.notes.append("LM perplexity and on title are model-made, not human ratings.")
        self.notes += {r.signature["paper"]: None for r in results if "paper" in r.signature}
        self.signature = first.signed

    @classmethod
    def over_seeds(
        cls, runs: Mapping[str, Sequence[Result]], keys: Sequence[str], papers: Sequence[Result]
    ) -> "Table":
        """A row for each name, with the mean and the standard deviation of its runs."""
        means = [Result.mean(name, own) for name, own in runs.items()]
        table = cls([*means, *papers], keys, len(means))
        for row, own in zip(table.rows, runs.values(), strict=False):
            for i, key in enumerate(table.keys):
                if len(values := [run.scores[key] for run in own if key in run.scores]) > 1:
                    row[i] = row[i]._replace(margin=statistics.stdev(values))
        table.notes[1:3] = ["Each cell is a mean over seeds, and ± their standard deviation."]
        return table

    def terminal(self, bold: bool = False) -> str:
        """With `bold`, it has the escape codes for that."""
        best = "\033[1m{}\033[0m" if bold else "{}"
        table = self._laid_out("plain", str, lambda c: f"{c.marked(best)}\n{c.stars}{c.interval}")
        notes = (note for note in self.notes if bold or not note.startswith("Bold"))
        return "\n".join([table, "", *notes, self.signature])

    def markdown(self) -> str:
        def escape(text: str) -> str:
            return re.sub(r"[\\`*_\[\]<>|&$~]", r"\\\g<0>", text)

        def show(c: TableCell) -> str:
            return f"{c.marked('**{}**')} {escape(c.interval + c.stars)}"

        table = self._laid_out("pipe", escape, show)
        return "\n".join([table, "", *map(escape, self.notes), "", f"`{self.signature}`"])

    def csv(self) -> str:
        text = io.StringIO()
        writer = csv.writer(text, lineterminator="\n")
        writer.writerow(
            ["system", *(k + end for k in self.keys for end in ("", "_margin", "_p")), "signature"]
        )
        for name, row, r in zip(self.names, self.rows, self.results, strict=True):
            figures = ("" if x is None else f"{x:.6g}" for cell in row for x in cell[:3])
            writer.writerow([as_text(name), *figures, "" if "paper" in r.signature else r.signed])
        return text.getvalue().rstrip("\n")

    def latex(self) -> str:
        def escape(text: str) -> str:
            return "".join(_LATEX.get(mark, mark) for mark in text)

        def show(c: TableCell) -> str:
            if c.margin is None:
                return c.marked(r"\textbf{{{}}}")
            figure = c.marked(r"\mathbf{{{}}}")
            return rf"${figure}_{{\pm {c.margin:.2f}}}^{{{c.stars}}}$"

        notes = rf"\par{{\footnotesize {escape(' '.join(self.notes))}}}"
        return "\n".join([f"% {self.signature}", self._laid_out("latex_raw", escape, show), notes])

    def html(self) -> str:
        def show(c: TableCell) -> str:
            return f"{c.marked('<b>{}</b>')}<small>{c.stars}{c.interval}</small>"

        return (
            f'<div class="wide scores">{self._laid_out("unsafehtml", html.escape, show)}</div>'
            f"<p>{html.escape(' '.join(self.notes))}</p>"
            f"<p><code>{html.escape(self.signature)}</code></p>"
        )

    def _laid_out(
        self, style: str, escape: Callable[[str], str], show: Callable[[TableCell], str]
    ) -> str:
        rows = zip(self.names, self.rows, strict=True)
        cells = [[escape(name), *map(show, row)] for name, row in rows]
        head, sides = ["system", *map(escape, self.headings)], ["left", *["right"] * len(self.keys)]
        return tabulate(cells, head, style, disable_numparse=True, colalign=sides)


def _best(results: Sequence[Result], key: str) -> set[str]:
    """The names with the best figure as it is shown. None, if the figures do not compare."""
    having = [result for result in results if key in result.scores]
    if key not in _HAS_BEST or len(having) < 2 or any(x.unlike(having[0], key) for x in having):
        return set()
    shown = {result.name: round(result.scores[key], 2) for result in having}
    best = (min if _LESS_IS_BETTER.search(key) else max)(shown.values())
    return {name for name, value in shown.items() if value == best}
