"""Gives text that was stored as Treebank tokens, as WritingPrompts is, its usual spacing back."""

import re

_STEPS = [
    (re.compile(pattern), replacement)
    for pattern, replacement in (
        (r"`` *", '"'),
        (r" *''", '"'),
        (r"(?<=[\u201c\u2018(\[]) +|(?<=\$) (?=\d)| +(?=[\u201d)\]%])", ""),
        (r"(?i) (?=n't\b|'(?:[dms]|ll|re|ve)\b)| (?=\u2019 ?(?:[dmst]|ll|re|ve)\b)", ""),
        (r"(?i)(?<=\w\u2019) (?=(?:[dmst]|ll|re|ve)\b)", ""),
        (r"(?i)\b(gon|wan) (na)\b|\b(got) (ta)\b", r"\1\2\3\4"),
        (r" +(?=[.,;:!?]+(?![\w]))", ""),
        (r"(?<=[\w.,!?]) (?=['\u2019](?!\w))", ""),
    )
]


def untokenize(text: str) -> str:
    """Text that was never tokenised stays as it is, but for a space before a stop or a comma."""
    for pattern, replacement in _STEPS:
        text = pattern.sub(replacement, text)
    return text
