"""Imports go one way, and each heavy library stays behind its own door."""

import ast
import dataclasses
import re
import subprocess
import sys

from storyvae.models.registry import FAMILIES
from tests.helpers import ROOT

LAYERS = [
    {"configs", "errors", "types", "version"},
    {"spec"},
    {"text", "metrics"},
    {"nn", "runtime"},
    {"models"},
    {"storage"},
    {"data"},
    {"training", "inference"},
    {"evaluation", "api"},
    {"__init__"},
    {"cli"},
    {"__main__"},
]
DOORS = {
    "absl": "cli/",
    "ml_collections": "cli/config.py",
    "nltk": "text/tokens.py",
    "pyarrow": "data/tables.py",
    "python_calamine": "data/tables.py",
    "matplotlib": ("evaluation/plots.py", "evaluation/report.py"),
    "torch": "evaluation/stand_ins.py",
    "transformers": "evaluation/stand_ins.py",
    "huggingface_hub": ("models/transformer/base.py", "storage/hub.py"),
    "orbax": "storage/checkpoints.py",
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
            if top == "storyvae":
                layer = rest[0] if rest else "__init__"
                assert layer == own or rank[layer] < rank[own], (path, rest)
            assert path.startswith(DOORS.get(top, "")), (path, top)
            assert not (top == "jax" and own in ("text", "metrics", "data")), path
    assert [path for path, source in SOURCES.items() if "jax.pmap" in source] == [
        "runtime/devices.py"
    ]


def test_nothing_outside_a_family_knows_it():
    """Neither its classes nor its fields, apart from those that the interface has."""
    for name, (spec, _) in FAMILIES.items():
        own = {field.name for field in dataclasses.fields(spec)} - {"vocab_size", "open_ended"}
        for path, source in SOURCES.items():
            if not path.startswith((f"models/{name}/", "models/registry.py")):
                assert f"storyvae.models.{name}" not in source, path
            if not path.startswith(tuple(f"models/{x}/" for x in FAMILIES)):
                assert not own & set(re.findall(r"spec\.(\w+)", source)), path


def test_no_two_classes_share_a_name():
    names = [name for x in SOURCES.values() for name in re.findall(r"(?m)^class (\w+)", x)]
    assert [name for name in set(names) if names.count(name) > 1] == []


def test_the_loop_and_the_sampler_do_not_need_tfds():
    program = (
        "import sys, storyvae.training.loop, storyvae.inference.sampler;"
        "print({'tensorflow', 'tensorflow_datasets'} & set(sys.modules))"
    )
    assert subprocess.check_output([sys.executable, "-c", program], text=True) == "set()\n"
