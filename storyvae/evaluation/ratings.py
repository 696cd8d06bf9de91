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
from storyvae.evaluation.sheets import (
    CRITERIA,
    INTERESTS,
    KEY,
    MAKES_SENSE,
    PROTOCOLS,
    RATED,
    Protocol,
)
from storyvae.metrics import resampling
from storyvae.metrics.agreement import krippendorff_alpha
from storyvae.storage.migrations import Record
from storyvae.storage.records import read_record

_LOG = logging.getLogger(__name__)


class Rating(NamedTuple):
    title: str  # Its id.
    system: str  # The one that was scored, or the first system's opponent.
    criterion: str
    value: int  # The score, or 100 if the first system won and 0 if it lost.
    sheet: str = ""


def summary(folder: str, encoding: str) -> dict[str, Any]:
    """Each system's mean, or the first one's win rate against it, and the raters' agreement."""
    key = _read_key(folder)
    ratings = _read_sheets(folder, key, encoding)
    (first, *others), criteria = key["systems"], key["criteria"]

    def of(criterion: str, system: str | None = None) -> list[Rating]:
        return [
            r
            for r in ratings
            if criterion in (r.criterion, "overall") and system in (r.system, None)
        ]

    def row(system: str) -> dict[str, Any]:
        columns = {criterion: of(criterion, system) for criterion in criteria}
        if key["protocol"] != "sense":
            columns["overall"] = of("overall", system)
        else:
            columns |= _shares(columns["sense"], columns.get("interest"))
            if lengths := key.get("lengths", {}).get(system):
                titles = {r.title for r in of("overall", system)}
                columns["length"] = [Rating(x, system, "length", lengths[x]) for x in titles]
        return {name: _mean(column) for name, column in columns.items()}

    pairs = [(r.value, key["human"][r.title]) for r in of("sense", RATED)]
    varies = len(pairs) > 1 and np.ptp(pairs, 0).all()
    return {
        "protocol": key["protocol"],
        "first": first,
        "raters": len({r.sheet for r in ratings}),
        "answers": len(ratings),
        "systems": {x: row(x) for x in (others if key["protocol"] == "pairs" else key["systems"])},
        "agreement": {
            criterion: krippendorff_alpha(_by_item(of(criterion))) for criterion in criteria
        },
    } | ({"spearman": float(stats.spearmanr(pairs).statistic)} if varies else {})


def story_scores(folder: str, encoding: str) -> dict[tuple[str, str], tuple[float, float]]:
    """Each (system, story id) that has both scores, with its mean sense and its mean interest."""
    key = _read_key(folder)
    if "interest" not in key["criteria"]:
        raise UserError(
            f"the sheets in {folder} do not ask for interest; write new ones with "
            "`storyvae sheets --protocol=sense`."
        )
    stories: dict[tuple[str, str], dict[str, list[int]]] = collections.defaultdict(dict)
    for r in sorted(_read_sheets(folder, key, encoding)):
        stories[r.system, r.title].setdefault(r.criterion, []).append(r.value)
    return {
        (system, title): (float(np.mean(own["sense"])), float(np.mean(own["interest"])))
        for (system, title), own in stories.items()
        if system != RATED and len(own) == 2
    }


def _read_key(folder: str) -> Record:
    if not os.path.exists(path := os.path.join(folder, KEY)):
        raise UserError(f"{folder} has no {KEY}; name the folder that `storyvae sheets` wrote.")
    key = read_record(epath.Path(path), "sheets")
    if not {"protocol", "systems", "sheets"} <= key.keys():
        raise UserError(f"{path} is damaged; restore it, or run the same `storyvae sheets` again.")
    # An early key names no criteria, and its blind reading asked for sense alone.
    return {"criteria": ["sense"] if key["protocol"] == "sense" else [*CRITERIA]} | key


def _read_sheets(folder: str, key: Record, encoding: str) -> list[Rating]:
    sheets = {name: list(_ratings(folder, name, key, encoding)) for name in key["sheets"]}
    if not any(sheets.values()):
        raise UserError(f"no sheet in {folder} has an answer; put the raters' files there first.")
    for name, sheet in sheets.items():
        if len(sheet) < (asked := len(key["sheets"][name]) * len(key["criteria"])):
            _LOG.warning("%s has %d of its %d answers.", name, len(sheet), asked)
    return [rating for sheet in sheets.values() for rating in sheet]


def _ratings(folder: str, name: str, key: Record, encoding: str) -> Iterator[Rating]:
    """Those of one sheet, which may not have come back."""
    if not os.path.exists(path := os.path.join(folder, name)):
        return
    shown, first = key["sheets"][name], key["systems"][0]
    protocol = PROTOCOLS[key["protocol"]]._replace(criteria=dict.fromkeys(key["criteria"], ""))
    for item, criterion, answer in _answers(path, shown, protocol, encoding):
        title, *sides = shown[item]
        if key["protocol"] != "pairs":
            yield Rating(title, sides[0], criterion, answer + 1, name)
        else:
            (opponent,) = set(sides) - {first}
            yield Rating(title, opponent, criterion, 100 * (sides[answer] == first), name)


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


def _shares(sense: list[Rating], interest: list[Rating] | None) -> dict[str, list[Rating]]:
    """As 100 or 0. Whether a story is good rests on the two scores that one rater gave it."""
    passed = [r._replace(value=100 * (r.value >= MAKES_SENSE)) for r in sense]
    if interest is None:
        return {"% makes sense": passed}
    interests = {(r.sheet, r.title): r.value >= INTERESTS for r in interest}
    both = (r for r in passed if (r.sheet, r.title) in interests)
    good = [r._replace(value=r.value * interests[r.sheet, r.title]) for r in both]
    return {"% makes sense": passed, "% good": good}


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
