"""Reads raters' sheets back, and sums them up."""

import collections
import logging
import os
import re
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
from etils import epath
from scipy import stats

from storyvae.data.columns import plain
from storyvae.data.entries import ReadOptions
from storyvae.data.tables import read_rows
from storyvae.errors import UserError
from storyvae.evaluation.sheets import KEY, MAKES_SENSE, PROTOCOLS, RATED, Protocol
from storyvae.metrics import resampling
from storyvae.metrics.agreement import krippendorff_alpha
from storyvae.storage.records import read_record

_LOG = logging.getLogger(__name__)


class Rating(NamedTuple):
    title: str  # Its id.
    system: str  # The one that was scored, or the first system's opponent.
    criterion: str
    value: int  # The score, or 100 if the first system won and 0 if it lost.


def summary(folder: str, encoding: str) -> dict[str, Any]:
    """Each system's mean, or the first one's win rate against it, and the raters' agreement."""
    if not os.path.exists(path := os.path.join(folder, KEY)):
        raise UserError(f"{folder} has no {KEY}; name the folder that `storyvae sheets` wrote.")
    key = read_record(epath.Path(path), "sheets")
    if not {"protocol", "systems", "sheets"} <= key.keys():
        raise UserError(f"{path} is damaged; restore it, or run the same `storyvae sheets` again.")
    (first, *others), criteria = key["systems"], PROTOCOLS[key["protocol"]].criteria
    sheets = {
        name: list(_ratings(os.path.join(folder, name), shown, key["protocol"], first, encoding))
        for name, shown in key["sheets"].items()
    }
    if not (ratings := [rating for sheet in sheets.values() for rating in sheet]):
        raise UserError(f"no sheet in {folder} has an answer; put the raters' files there first.")
    for name, sheet in sheets.items():
        if len(sheet) < (asked := len(key["sheets"][name]) * len(criteria)):
            _LOG.warning("%s has %d of its %d answers.", name, len(sheet), asked)

    def of(criterion: str, system: str | None = None) -> list[Rating]:
        return [
            r
            for r in ratings
            if criterion in (r.criterion, "overall") and system in (r.system, None)
        ]

    def row(system: str) -> dict[str, Any]:
        means = {criterion: _mean(of(criterion, system)) for criterion in criteria}
        if key["protocol"] != "sense":
            return means | {"overall": _mean(of("overall", system))}
        passed = [r._replace(value=100 * (r.value >= MAKES_SENSE)) for r in of("sense", system)]
        return means | {"% makes sense": _mean(passed)}

    pairs = [(r.value, key["human"][r.title]) for r in of("sense", RATED)]
    varies = len(pairs) > 1 and np.ptp(pairs, 0).all()
    return {
        "protocol": key["protocol"],
        "first": first,
        "raters": sum(map(bool, sheets.values())),
        "answers": len(ratings),
        "systems": {x: row(x) for x in (others if key["protocol"] == "pairs" else key["systems"])},
        "agreement": {
            criterion: krippendorff_alpha(_by_item(of(criterion))) for criterion in criteria
        },
    } | ({"spearman": float(stats.spearmanr(pairs).statistic)} if varies else {})


def _ratings(
    path: str, shown: Mapping[str, Sequence[str]], protocol: str, first: str, encoding: str
) -> Iterator[Rating]:
    """Those of one sheet, which may not have come back."""
    answers = _answers(path, shown, PROTOCOLS[protocol], encoding) if os.path.exists(path) else ()
    for item, criterion, answer in answers:
        title, *sides = shown[item]
        if protocol != "pairs":
            yield Rating(title, sides[0], criterion, answer + 1)
        else:
            (opponent,) = set(sides) - {first}
            yield Rating(title, opponent, criterion, 100 * (sides[answer] == first))


def _answers(
    path: str, shown: Mapping[str, Sequence[str]], protocol: Protocol, encoding: str
) -> Iterator[tuple[str, str, int]]:
    """Each filled cell's item and criterion, and its place among the protocol's answers."""
    columns = "item", *protocol.criteria
    names, rows = read_rows(
        path, ReadOptions(encoding), lambda names: len({*map(plain, names)} & {*columns})
    )
    keys, seen = [plain(name) for name in names], set()
    for column in columns:
        if keys.count(column) != 1:
            raise UserError(f"{path} needs one column named {column}; restore the sheet's header.")
    for where, cells in rows:
        item, *answers = (cells[keys.index(column)].strip().upper() for column in columns)
        if item not in shown or item in seen:
            problem = "repeats the item" if item in seen else "has the unknown item"
            raise UserError(f"{where} {problem} {item[:20]!r}; keep each sheet's name and items.")
        seen.add(item)
        for criterion, answer in zip(protocol.criteria, answers, strict=True):
            whole = re.sub(r"(?<=\d)[.,]0+$", "", answer)  # A spreadsheet may write 2 as 2.0.
            if whole in protocol.answers:
                yield item, criterion, protocol.answers.index(whole)
            elif answer:
                raise UserError(f"{where}: {criterion} is {answer[:20]!r}; {protocol.task}.")


def _by_item(ratings: Sequence[Rating]) -> list[list[int]]:
    items = collections.defaultdict(list)
    for rating in sorted(ratings):
        items[rating.title, rating.system].append(rating.value)
    return list(items.values())


def _mean(ratings: Sequence[Rating]) -> dict[str, float | None]:
    """With its 95% margin. Items are resampled whole, as one story's ratings go together."""
    if not (items := _by_item(ratings)):
        return {"mean": None, "margin": None}
    sums, counts = np.array([(sum(values), len(values)) for values in items], float).T
    mean, *draws = resampling.ratio(resampling.halves(len(items)), sums, counts)
    return {"mean": float(mean), "margin": resampling.margin(np.array(draws)) if draws else None}
