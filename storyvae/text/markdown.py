"""A Markdown document as a title and plain prose."""

import re

import yaml
from markdown_it import MarkdownIt

from storyvae.errors import UserError

_FRONT_MATTER = re.compile(r"(?s)\s*--- *\n(\w[\w-]*:.*?)\n--- *(?:\n|$)")
_OPENING = re.compile(rf"{_FRONT_MATTER.pattern}|\s*#+ \S")
_SUFFIXES = ".md", ".markdown"
# In a story, an indented paragraph is no code, and a line that opens with a dash no list.
_PARSER = MarkdownIt("js-default").disable(["code", "list"])


def is_markdown(path: str, text: str) -> bool:
    return path.lower().endswith(_SUFFIXES) or bool(_OPENING.match(text))


def is_document(path: str, start: str, has_titles: bool) -> bool:
    """Whether a file is one story in Markdown: it has front matter, or a heading and no others."""
    is_headed = _FRONT_MATTER.match(start) or (_OPENING.match(start) and not has_titles)
    return path.lower().endswith(_SUFFIXES) and bool(is_headed)


def from_markdown(text: str, where: str) -> tuple[str, str]:
    """The title is the front matter's, or else the opening heading. Other headings are left out."""
    title, paragraphs, is_heading = "", list[str](), False
    if front := _FRONT_MATTER.match(text):
        try:
            title = str(dict(yaml.load(front[1], yaml.BaseLoader)).get("title", ""))
        except (yaml.YAMLError, ValueError):
            raise UserError(f"{where}: the front matter is not YAML; quote its values.") from None
    for block in _PARSER.parse(text[front.end() if front else 0 :]):
        parts = (x for x in block.children or [block] if x.type != "image")
        prose = "".join("\n" if x.type.endswith("break") else x.content for x in parts)
        if is_heading and not (title or paragraphs):
            title = prose
        elif prose and not is_heading:
            paragraphs.append(prose)
        is_heading = block.type == "heading_open"
    return title, "\n\n".join(paragraphs)
