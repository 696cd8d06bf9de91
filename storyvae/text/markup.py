"""Finds what is left in text that was never turned back into plain prose."""

import re

MARKUP = {
    kind: re.compile(pattern)
    for kind, pattern in {
        "a control token or an HTML tag": (
            r"<(?!newline>)[|/]?[A-Za-z][\w|:-]{0,40}(?: [^<>]{0,200}=[^<>]{0,200}| ?/)?>"
            r"|\[/?(?!NSFW)[A-Z_]{3,20}\]|-[LR][RSC]B-"
        ),
        "an HTML entity": r"&(?:#\d+|#x[\da-fA-F]+|[a-zA-Z]{2,8});",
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
