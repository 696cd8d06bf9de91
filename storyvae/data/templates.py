"""Takes off what a file puts around most of its stories: labels, title lines and marks.

What only a few stories have is their own text, and stays.
"""

import functools
import itertools
import re
from collections.abc import Callable, Iterator

from storyvae.data.entries import FIRST_SENTENCE, Entry, ReadOptions, title_key
from storyvae.text import markup
from storyvae.text.headings import line_style

_SAMPLE = 100  # Stories that show what the file does.
_bare = functools.partial(markup.TITLE_MARKS.sub, "")


def without_template(entries: Iterator[Entry], reading: ReadOptions) -> Iterator[Entry]:
    if reading.title_column == FIRST_SENTENCE:
        entries = (entry._replace(title="", has_title=False) for entry in entries)
    sample = list(itertools.islice(entries, _SAMPLE))
    rules: dict[str, Callable[[Entry], Entry]] = {
        "stories taken from between labels such as Title: and Story:": _labelled,
        "stories had a mark such as END removed": _without(markup.STORY_MARKS),
        "title lines taken off their stories": functools.partial(_title_line, reading=reading),
        "titles had a mark such as 1. or -> removed": lambda x: x._replace(title=_bare(x.title)),
    }
    used, changed = {}, sample
    for what, rule in rules.items():
        if 2 * sum(rule(entry) != entry for entry in changed) > len(sample):
            used[what], changed = rule, list(map(rule, changed))
    if not any("n't" in entry.story for entry in sample):
        used["stories had split contractions joined"] = _without(markup.SPLIT_CONTRACTION)
    for entry in itertools.chain(sample, entries):
        for what, rule in used.items():
            if (new := rule(entry)) != entry:
                reading.notes.add(what, entry.where)
                entry = new
        yield entry


def _labelled(entry: Entry) -> Entry:
    if entry.is_split or not (found := markup.LABELLED.match(entry.story)):
        return entry
    title = entry.title if entry.has_title else re.split(r"\n\W*\w+:", found[1])[0]
    return entry._replace(title=title, story=entry.story[found.end() :], has_title=True)


def _title_line(entry: Entry, reading: ReadOptions) -> Entry:
    """The first line, if it repeats the title or can stand for a missing one."""
    line, _, rest = entry.story.strip().partition("\n")
    own, known = (title_key(_bare(x)) for x in (line, entry.title))
    may_be = reading.needs_title and not entry.has_title and (not known or "." in rest)
    if entry.is_split or not ((rest and own == known) or (may_be and line_style(line, rest))):
        return entry
    title = entry.title if entry.has_title else line
    return entry._replace(title=title, story=rest, has_title=True)


def _without(marks: re.Pattern[str]) -> Callable[[Entry], Entry]:
    return lambda entry: entry._replace(story=marks.sub("", entry.story))
