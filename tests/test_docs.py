"""The docs' links lead somewhere, and their commands' flags and config fields exist."""

import importlib
import re
import shlex

import pytest
from absl import flags

from storyvae.cli.config import read_config, specs
from tests.helpers import ROOT

PAGES = sorted(
    str(path.relative_to(ROOT))
    for pattern in ("README.md", "docs/**/*.md", "notebooks/*.md", "storyvae/shipped/**/*.md")
    for path in ROOT.glob(pattern)
)
_FENCED = r"(?s)```(\w*)\n(.*?)```"


def anchors(path):
    headings = re.findall(r"(?m)^#+ (.*)", re.sub(_FENCED, "", path.read_text()))
    return {re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings}


def commands(page):
    for language, block in re.findall(_FENCED, (ROOT / page).read_text()):
        common = ""
        for line in block.replace("\\\n", "").splitlines() if language == "sh" else ():
            if assigned := re.fullmatch(r'common\+?="(.*)"', line):
                common += assigned[1]
            elif line.startswith("storyvae "):
                yield shlex.split(line.replace("$common", common))[1:]


@pytest.mark.parametrize("page", PAGES)
def test_links_lead_somewhere(page):
    path = ROOT / page
    for file, anchor in re.findall(r"\]\((?!https:)([^)#]*)#?([^)]*)\)", path.read_text()):
        target = path.parent / file if file else path
        assert target.exists()
        assert not anchor or anchor in anchors(target)


def test_commands_parse():
    found = [argv for page in PAGES for argv in commands(page)]
    assert len(found) > 30
    for argv in found:
        command, values = importlib.import_module(f"storyvae.cli.{argv[0]}"), flags.FlagValues()
        command.define_flags(values)
        _, *extra = values(argv, known_only=True)
        if argv[0] == "train":
            choice = values.config.replace("cvae_mixture", "cvae")  # test_extending.py adds it.
            specs(read_config(choice.replace("configs/", f"{ROOT}/configs/"), extra), "cpu")
        elif argv[0] == "sweep":
            specs(read_config(f"{values.presets[0]},{values.scale}", extra), "cpu")
        else:
            assert not extra, argv
