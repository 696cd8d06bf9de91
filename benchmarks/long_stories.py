"""The figures of docs/long-stories.md. It needs the `stand-ins` extra.

    python -m benchmarks.long_stories STEP... --references=runs/long/test.jsonl --out=runs/long/test

write   writes a story for each reference's premise and characters, with each system
sheets  writes two blind sheets of pairs, with the sides swapped. A reader answers each in a file
        named as the sheet with .answers, with lines such as "7 A"
time    times one story of 250 words and one of 1,000, each in a process of its own
score   prints all that there is so far, as JSON
"""

import json
import pathlib
import random
import re
import subprocess
import sys
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np
from absl import app, flags

from benchmarks.machine import describe_machine
from benchmarks.rounds import output_of
from storyvae.cli.scoring import EMBEDDER, LANGUAGE_MODEL
from storyvae.spec.brief import Brief
from storyvae.text.phrases import folded, mentioned
from storyvae.text.sentences import split_sentences

REFERENCES = flags.DEFINE_string("references", None, "From launch/long_corpus.py.", required=True)
OUT = flags.DEFINE_string("out", None, "The folder of stories and sheets.", required=True)
MODEL = flags.DEFINE_string("model", "smol-360m-long", "A model with an outline.")
WORDS, INSTRUCT = 300, "HuggingFaceTB/SmolLM2-360M-Instruct"
OURS = {"outline": [], "no outline": ["--noplan", "--latent_temperature=0"]}
CONTROLS = "no outline", "instruct"
_QUESTION = """Each item has a premise and two stories. Say which holds together better as a story:
it keeps to its premise, its people stay who they are, events follow from one another without
contradiction, it does not go round in circles, and it reaches an end. Give no credit for length or
polish as such. A story that stops in the middle of a sentence was cut by a limit, so do not hold
its lack of an end against it. Choose A or B even in a tie.
"""
_TIMED = """import json, re, sys, time, storyvae
model, seconds = storyvae.load(sys.argv[1]), []
for seed in range(2):
    start = time.perf_counter()
    model.generate(premise=sys.argv[2], words=int(sys.argv[3]), seed=seed)
    seconds.append(round(time.perf_counter() - start, 1))
memory = int(re.search(r"VmHWM:\\s*(\\d+)", open("/proc/self/status").read())[1]) // 1024
print(json.dumps({"seconds": seconds[1], "peak_rss_mb": memory}))
"""


def rows_of(path: pathlib.Path) -> list[dict[str, Any]]:
    return [*map(json.loads, path.read_text().splitlines())]


def write_rows(path: pathlib.Path, rows: Sequence[dict[str, Any]]) -> None:
    path.write_text("".join(json.dumps(row) + "\n" for row in rows))


def instructed(references: Sequence[dict[str, Any]]) -> Iterator[str]:
    import torch
    import transformers

    tokenizer = transformers.AutoTokenizer.from_pretrained(INSTRUCT, padding_side="left")
    model = transformers.AutoModelForCausalLM.from_pretrained(INSTRUCT, dtype=torch.bfloat16)
    torch.manual_seed(0)
    for some in (references[i : i + 40] for i in range(0, len(references), 40)):
        asked = [
            f"Write a story of about {WORDS} words from this premise: {x['title']}"
            + f"\nIts characters are {', '.join(x['characters'])}." * bool(x["characters"])
            for x in some
        ]
        chats = [[{"role": "user", "content": text}] for text in asked]
        given = tokenizer.apply_chat_template(
            chats, add_generation_prompt=True, padding=True, return_dict=True, return_tensors="pt"
        )
        sampling = {"do_sample": True, "temperature": 0.7, "top_p": 0.9, "repetition_penalty": 1.1}
        ids = model.generate(**given, **sampling, max_new_tokens=4 * WORDS)
        yield from tokenizer.batch_decode(ids[:, given["input_ids"].shape[1] :], True)


def write(references: Sequence[dict[str, Any]], folder: pathlib.Path) -> None:
    """Stories that are there already are kept."""
    briefs = [{"premise": x["title"], "characters": x["characters"]} for x in references]
    write_rows(folder / "briefs.jsonl", briefs)
    if not (path := folder / "instruct.jsonl").exists():
        write_rows(path, [{"story": text} for text in instructed(references)])
    for name, own in OURS.items():
        if not (path := folder / f"{name}.jsonl").exists():
            given = [f"--model={MODEL.value}", f"--titles={folder}/briefs.jsonl", f"--out={path}"]
            command = [sys.executable, "-m", "storyvae", "generate", f"--words={WORDS}"]
            subprocess.run([*command, *given, *own], check=True)


def pairs(count: int) -> list[tuple[int, str, bool]]:
    """Each premise's number, a control, and whether ours is A on the first sheet."""
    rng = random.Random(0)
    items = [(i, name, rng.random() < 0.5) for i in range(count) for name in CONTROLS]
    return rng.sample(items, len(items))


def write_sheets(references: Sequence[dict[str, Any]], folder: pathlib.Path) -> None:
    texts = {
        x: [row["story"] for row in rows_of(folder / f"{x}.jsonl")] for x in (*OURS, *CONTROLS)
    }
    for sheet in (0, 1):
        items = [_QUESTION]
        for number, (i, control, is_first) in enumerate(pairs(len(references)), 1):
            a, b = (texts["outline"][i], texts[control][i])[:: 1 if is_first != sheet else -1]
            a, b = (re.sub(r"\s*\n\s*", "\n", x.strip()) for x in (a, b))
            items.append(f"=== {number}. {references[i]['title']}\n--- A\n{a}\n--- B\n{b}\n")
        (folder / f"pairs-{sheet}.txt").write_text("\n".join(items))


def preferred(count: int, folder: pathlib.Path) -> dict[str, list[float]]:
    """For each control, the percentage of pairs in which each reader chose ours."""
    shares: dict[str, list[float]] = {name: [] for name in CONTROLS}
    for path in sorted(folder.glob("pairs-[01].answers")):
        answers = dict(map(str.split, path.read_text().strip().splitlines()))
        wins = dict.fromkeys(CONTROLS, 0)
        for number, (_, control, is_first) in enumerate(pairs(count), 1):
            wins[control] += {"A": True, "B": False}[answers[str(number)]] == (
                is_first != int(path.stem[-1])
            )
        for name, won in wins.items():
            shares[name].append(100 * won / count)
    return shares


def measured(texts: Sequence[str], references: Sequence[dict[str, Any]], embed: Any) -> dict:
    """Percentages, but for `words`."""
    words = [text.split() for text in texts]
    halves = [(" ".join(x[: len(x) // 2]), " ".join(x[len(x) // 2 :])) for x in words]
    plain = [folded(re.sub("['\u2019]", "", text)).split() for text in texts]
    grams = [[*zip(x, x[1:], x[2:], x[3:], strict=False)] for x in plain]
    sentences = [[folded(x).strip() for x in split_sentences(text)] for text in texts]
    named = [
        all(mentioned(half, [name]) for half in own)
        for own, row in zip(halves, references, strict=True)
        for name in Brief.of({"characters": row["characters"]}).names
    ]
    premises = embed([row["title"] for row in references])

    def on_premise(some: Sequence[str]) -> float:
        return np.mean((embed(some) @ premises.T).argmax(1) == np.arange(len(some)))

    is_whole = [bool(re.search(r"""[.!?\u2026][)"'\u201d\u2019*]*\s*$""", x)) for x in texts]
    shares: dict[str, Any] = {
        "repeated_4grams": 1 - sum(len(set(x)) for x in grams) / sum(map(len, grams)),
        "with_a_sentence_twice": np.mean([len(set(x)) < len(x) for x in sentences]),
        "right_length_and_whole": np.mean(
            [abs(len(x) / WORDS - 1) <= 0.25 and y for x, y in zip(words, is_whole, strict=True)]
        ),
        "characters_in_both_halves": np.mean(named),
        "on_premise": on_premise(texts),
        "second_half_on_premise": on_premise([second for _, second in halves]),
    }
    counts = {"words": round(np.mean([*map(len, words)])), "characters": len(named)}
    return counts | {name: round(100 * float(x), 2) for name, x in shares.items()}


def score(references: Sequence[dict[str, Any]], folder: pathlib.Path) -> dict[str, Any]:
    from storyvae.evaluation.stand_ins import StandIns

    embed, systems = StandIns(LANGUAGE_MODEL, EMBEDDER).embed, {"human": references}
    systems |= {x.stem: rows_of(x) for x in sorted(folder.glob("*.jsonl")) if x.stem != "briefs"}
    result = {
        name: measured([row["story"] for row in rows], references, embed)
        for name, rows in systems.items()
    }
    result["outline_preferred_to"] = preferred(len(references), folder)
    return result | {x.stem: json.loads(x.read_text()) for x in folder.glob("costs.json")}


def time_it(references: Sequence[dict[str, Any]], folder: pathlib.Path) -> None:
    """The first story of a process compiles, and is not timed."""
    command = [sys.executable, "-c", _TIMED, MODEL.value, references[0]["title"]]
    runs = {x: output_of(x, [*command, x], {}) for x in ("250", "1000")}
    (folder / "costs.json").write_text(json.dumps(runs | {"machine": describe_machine()}))


def main(argv: list[str]) -> None:
    steps = {"write": write, "sheets": write_sheets, "time": time_it, "score": score}
    if not argv[1:] or set(argv[1:]) - steps.keys():
        raise app.UsageError(f"name steps from {', '.join(steps)}.")
    (folder := pathlib.Path(OUT.value)).mkdir(parents=True, exist_ok=True)
    for name in argv[1:]:
        if result := steps[name](rows_of(pathlib.Path(REFERENCES.value)), folder):
            print(json.dumps(result, indent=1))


if __name__ == "__main__":
    app.run(main)
