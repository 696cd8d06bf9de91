"""Finds what is not prose in a text: markup, labels, marks and licences."""

import itertools
import re
from collections.abc import Iterable, Iterator, Sequence

MARKUP = {
    kind: re.compile(pattern)
    for kind, pattern in {
        "a control token or an HTML tag": (
            r"<(?!newline>)[|/]?[A-Za-z][\w|:-]{0,40}(?: [^<>]{0,200}=[^<>]{0,200}| ?/)?>"
            r"|\[/?(?!NSFW)[A-Z_]{3,20}\]|-[LR][RSC]B-"
        ),
        "an HTML entity": r"&(?:#\d+|#x[\da-fA-F]+|[a-zA-Z]{2,8});",
        "a Markdown heading": r"(?m)^#{1,6} \w",
        "a subword mark": r"@@(?!\S)|@[-.,]@|##(?<=\s##)[a-z]|\u2581|\u0120",
        "an escape sequence": r"""\\(?:[nrt"']|[ux][\da-fA-F]{2})""",
        "a control character": r"[\x01-\x08\x0e-\x1b\x7f]",
        "text in the wrong encoding": r"\u00e2\u20ac|\u00c3[\u00a0-\u00bf]|\ufffd",
        "a separator of fields": r"\|(?<!<\|)(?!>)\|*|\t(?<=\S\t)(?=\S)",
        "a numbered field": r"\A\s*(?:\S{0,20}\d[\t\n]|\d+[.):|] )",
        "a list or an object": r"""\A\s*[\[{]+["'\u2018\u2019\u201c]""",
        "a mark for a missing value": r"\A(?:nan|NaN|null|NULL|#?N/A)\Z",
    }.items()
}

# Up to the start of the story, in Alpaca's and chat templates or under Title: and Story:.
_LABEL = r"(?:^|###|\|>)[ *#]*+(?:{})\**(?::\**|\n)"
LABELLED = re.compile(
    r"(?ims).{0,1000}?"
    + _LABEL.format("title|prompt|instruction|user|human")
    + "(.{1,5000}?)"
    + _LABEL.format("story|text|response|completion|output|answer|assistant")
)
_CONTROL = r"<\|\w+\|>|</?s>|\[/?INST\]|[<\[](?i:[be]o[st]|end)[>\]]"
LIST_NUMBER = r"\(?(?:\d{1,4}|(?![CL]\.)[IVXLC]{1,7})[.)]\s"
TITLE_MARKS = re.compile(
    r"\A\s*+(?=\S)(?:(?:[-*+\u2013\u2022-\u2023\u25a0-\u25ff\uf0b7]|#+)\s+)?(?:\*\*)?"
    rf"(?:{LIST_NUMBER}|(?:\d+|[a-z][.)]?)\t)?(?:\s*\**(?i:title|prompt):)?(?<=\S[\s*:])"
    rf"|\*\*|{_CONTROL}|(?:-{{1,2}}>|=>|###)\s*+\Z"
)
STORY_MARKS = re.compile(
    rf"\A\s*+(?:(?:{_CONTROL})\s*+)++|\A\s*+\**(?i:story):\**"
    rf"|(?:{_CONTROL}|###|(?<=[^\w]\s)END)\s*+\Z"
)
# Moses writes "didn 't", and BERT's tokeniser "didn ' t".
SPLIT_CONTRACTION = re.compile(
    r" (?:(?<=n )(?='t\b)|(?<=\w )(?=' {0}\b)|(?<=\w ' )(?={0}\b))".format("(?:[dmst]|ll|re|ve)")
)
_TAG = r"(?:WP|SP|EU|CW|TT|MP|IP|PM|PI|CC|OT|RF|FF|CS|NSFW|Writing Prompt)"
_TAGS = rf" ?{_TAG}(?: ?[/,+&] ?{_TAG})* ?"
REDDIT_TAGS = re.compile(rf"(?i)[\[{{]{_TAGS}[\]}}]|^(?:\({_TAGS}\) ?)+")
_LOOSE_APOSTROPHE = re.compile(r"\u2019 (?=(?:s|t|d|m|ll|re|ve)\b)")  # WritingPrompts has these.
_GUTENBERG = re.compile(r"(?i)(?:\*+ ?(?:(start)|end)|end) of (?:the |this )?project gutenberg")


def mended(text: str) -> str:
    """Closes the spaces around a curly apostrophe, so that its word is tokenised as usual."""
    *broken, last = _LOOSE_APOSTROPHE.split(text)
    return "\u2019".join([*(part.removesuffix(" ") for part in broken), last])


def without_licence(lines: Iterable[str], start: Sequence[str]) -> Iterator[tuple[int, str]]:
    """Numbers a file's lines, less Project Gutenberg's header and licence if `start` has one."""
    marks = (n for n, mark in enumerate(map(_GUTENBERG.match, start), 1) if mark and mark[1])
    body = itertools.islice(enumerate(lines, 1), first := next(marks, 0), None)
    return itertools.takewhile(lambda line: not (first and _GUTENBERG.match(line[1])), body)
