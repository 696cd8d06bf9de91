"""Times another library on a pretrained base once, and prints one JSON line.

    python -m benchmarks.pretrained_peers JOB JOB.json

`benchmarks.pretrained` writes the job's file. CTranslate2 decodes with no adapter, as after merging
one, and transformers trains LoRA of rank 8 with peft.
"""

import json
import pathlib
import statistics
import sys
import time
from collections.abc import Callable
from typing import Any

from benchmarks.job import PRETRAINED_TRAIN_BATCH, TEMPERATURE

_BATCH_SIZES = 16, 32, 64, 128, 200, 400


def convert(job: dict[str, Any]) -> dict[str, Any]:
    """Also finds the batch size at which it writes fastest."""
    import ctranslate2

    ctranslate2.converters.TransformersConverter(job["base"]).convert(
        job["converted"], quantization="int8"
    )
    write, rates = _writer(job), {}
    write(job["titles"][:2], 2)
    for size in _BATCH_SIZES:
        start = time.perf_counter()
        write((job["titles"] * size)[:size], 8)
        rates[size] = size / (time.perf_counter() - start)
    return {"batch_size": max(rates, key=rates.__getitem__)}


def many_drafts(job: dict[str, Any]) -> dict[str, Any]:
    """Every draft has the mean length of ours, so no row of a batch ever waits for another."""
    write, size = _writer(job), job["batch_size"]
    titles = [title for title in job["titles"] for _ in range(job["drafts"])]
    for first in range(0, len(titles), size):
        write(titles[first : first + size], round(statistics.mean(job["lengths"])))
    return {}


def one_story(job: dict[str, Any]) -> dict[str, Any]:
    write, count = _writer(job), job["single_stories"]
    write(job["titles"][:1], 2)
    start = time.perf_counter()
    for title, length in zip(job["titles"][:count], job["lengths"], strict=False):
        write([title], length)
    return {"one_story_ms": 1000 * (time.perf_counter() - start) / count}


def _writer(job: dict[str, Any]) -> Callable[[list[str], int], object]:
    sys.modules.setdefault("torch", None)  # type: ignore[arg-type]  # Only its converters use it.
    sys.modules.setdefault("transformers", None)  # type: ignore[arg-type]
    import ctranslate2
    import tokenizers

    tokenizer = tokenizers.Tokenizer.from_pretrained(job["base"])
    generator = ctranslate2.Generator(job["converted"], compute_type="int8")
    options = {"sampling_topk": 0, "sampling_temperature": TEMPERATURE}

    def write(titles: list[str], length: int) -> object:
        prompts = [tokenizer.encode(f"Title: {title}\n").tokens for title in titles]
        lengths = {"min_length": length, "max_length": length, "include_prompt_in_result": False}
        return generator.generate_batch(prompts, **options, **lengths)

    return write


def train(job: dict[str, Any]) -> dict[str, Any]:
    """Each step packs its stories into one row, whose positions tell attention where they start."""
    import peft
    import torch
    import transformers

    torch.set_flush_denormal(True)
    tokenizer = transformers.AutoTokenizer.from_pretrained(job["base"])
    model = transformers.AutoModelForCausalLM.from_pretrained(job["base"], dtype=job["precision"])
    adapted = peft.get_peft_model(model, peft.LoraConfig(r=8, target_modules="all-linear"))
    optimizer = torch.optim.Adam([x for x in adapted.parameters() if x.requires_grad], fused=True)
    pack, size, rates = transformers.DataCollatorWithFlattening(), PRETRAINED_TRAIN_BATCH, []
    for first in range(0, len(job["stories"]), size):
        batch = pack([tokenizer(text) for text in job["stories"][first : first + size]])
        start = time.perf_counter()
        optimizer.zero_grad()
        adapted(**batch, use_cache=False).loss.backward()
        optimizer.step()
        rates.append(batch["input_ids"].numel() / (time.perf_counter() - start))
    return {"train_tokens_per_s": statistics.median(rates[1:])}


if __name__ == "__main__":
    jobs = {work.__name__: work for work in (convert, many_drafts, one_story, train)}
    print(json.dumps(jobs[sys.argv[1]](json.loads(pathlib.Path(sys.argv[2]).read_text()))))
