"""Imports go one way, and each heavy library stays behind its own door."""

import ast
import subprocess
import sys

from tests.helpers import ROOT

LAYERS = [
    {"errors", "types"},
    {"spec", "files"},
    {"text", "metrics"},
    {"nn", "runtime"},
    {"data"},
    {"models"},
    {"training", "sampling"},
    {"probing"},
    {"evaluation", "api"},
    {"cli"},
    {"__init__", "__main__"},
]
DOORS = {
    "absl": "cli/",
    "ml_collections": "cli/config.py",
    "nltk": "text/tokens.py",
    "matplotlib": ("evaluation/plots.py", "evaluation/report.py"),
    "torch": "evaluation/stand_ins.py",
    "transformers": "evaluation/stand_ins.py",
    "orbax": "runtime/checkpoints.py",
    "tensorflow_datasets": ("data/builders.py", "data/datasets.py"),
}
SOURCES = {
    str(p.relative_to(ROOT / "storyvae")): p.read_text() for p in (ROOT / "storyvae").rglob("*.py")
}


def imports(source):
    for node in ast.walk(ast.parse(source)):
        if isinstance(node, ast.Import):
            yield from (alias.name.split(".") for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            yield from ([*node.module.split("."), alias.name] for alias in node.names)


def test_imports_go_one_way():
    rank = {name: i for i, layer in enumerate(LAYERS) for name in layer}
    for path, source in SOURCES.items():
        own = path.split("/")[0].removesuffix(".py")
        for top, *rest in imports(source):
            if top == "storyvae" and rest:
                assert rest[0] == own or rank[rest[0]] < rank[own], (path, rest)
            assert path.startswith(DOORS.get(top, "")), (path, top)
            assert not (top == "jax" and own in ("text", "metrics", "data")), path
    assert [path for path, source in SOURCES.items() if "jax.pmap" in source] == [
        "runtime/devices.py"
    ]


def test_the_loop_and_the_sampler_need_neither_tfds_nor_nltk():
    program = (
        "import sys, storyvae.training.loop, storyvae.sampling.sampler;"
        "print({'nltk', 'tensorflow', 'tensorflow_datasets'} & set(sys.modules))"
    )
    assert subprocess.check_output([sys.executable, "-c", program], text=True) == "set()\n"
