"""Runs storyvae and its peers in turns, each time in a fresh process."""

import csv
import gzip
import itertools
import json
import os
import subprocess
import sys
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from storyvae.data.corpus import Corpus
from storyvae.runtime.startup import ALLOCATOR_SETTINGS

Runs = list[dict[str, Any]]


class Case(NamedTuple):
    flags: Sequence[str]  # Of `benchmarks.measure`.
    peers: Sequence[str] = ()


def module(name: str, *arguments: str) -> list[str]:
    return [sys.executable, "-m", f"benchmarks.{name}", *arguments]


def allocator_settings() -> dict[str, str]:
    """What our commands tell glibc, as the environment of another program."""
    return {name: str(value) for name, (_, value) in ALLOCATOR_SETTINGS.items()}


def output_of(label: str, command: Sequence[str], env: Mapping[str, str]) -> dict[str, Any]:
    """The JSON on its last line."""
    line = subprocess.check_output(command, env={**os.environ, **env}, text=True).splitlines()[-1]
    print(f"{label}: {line:.300}", file=sys.stderr, flush=True)
    return json.loads(line)


def in_turns(
    cases: Mapping[str, Case], peers: Mapping[str, Sequence[str]], rounds: int, steps: int
) -> dict[str, dict[str, Runs]]:
    """For each case, the runs of "storyvae" and of its peers. Cases may share a peer's runs."""
    ours: dict[str, Runs] = {name: [] for name in cases}
    theirs: dict[str, Runs] = {name: [] for name in peers}
    for turn, (name, case) in itertools.product(range(rounds), cases.items()):
        command = module("measure", *case.flags, f"--steps={steps}")
        ours[name].append(output_of(name, [*command, *["--noprofile"] * (turn > 0)], {}))
        for peer in case.peers:
            if len(theirs[peer]) == turn:
                command = [*peers[peer], f"--steps={steps}"]
                theirs[peer].append(output_of(peer, command, allocator_settings()))
    return {
        name: {"storyvae": ours[name]} | {peer: theirs[peer] for peer in case.peers}
        for name, case in cases.items()
    }


def write_for_peers(data: str, folder: str, count: int = 2000) -> str:
    """The first training stories, as ROCStories lays them out. Returns the file's name."""
    corpus, path = Corpus.open(data), f"{folder}/stories.csv.gz"
    lines, sizes = corpus.text("train"), np.diff(corpus.train.story_starts)[:count]
    with gzip.open(path, "wt", encoding="utf-8", newline="") as file:
        rows = ([i, *itertools.islice(lines, size)] for i, size in enumerate(sizes))
        csv.writer(file).writerows([["id", "title"], *rows])
    return path
