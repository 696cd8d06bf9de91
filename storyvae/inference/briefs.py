"""The brief of one story: its row's, and its request's."""

import json

from storyvae.data.readers import Row
from storyvae.errors import UserError
from storyvae.spec.brief import Brief
from storyvae.spec.decoding import Request
from storyvae.text.phrases import found_in


def brief_of(row: Row, request: Request, only: tuple[str, ...] | None = None) -> Brief:
    """Reads `only` those of the row's cells. Refuses a ban on text that the story must hold."""
    brief = Brief.from_cells(row.brief, row.where, only).over(request.brief)
    given = {name: getattr(request, name) for name in ("opening", "ending", "fill")}
    given |= {"characters": " ".join(brief.names), "outline": " ".join(brief.outline)}
    given["keywords"] = " ".join(request.keywords)
    for name, text in given.items():
        for phrase in found_in(text, brief.ban):
            where = f"{row.where}: " if row.where else ""
            raise UserError(
                f"{where}{phrase!r} is banned, and is in the {name}; remove it from one."
            )
    return brief


def asks_for_a_long_story(row: Row) -> bool:
    return bool(json.loads(row.brief or "{}").keys() - {"ban"})
