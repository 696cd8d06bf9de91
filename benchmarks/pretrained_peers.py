"""Times another library on a pretrained base once, and prints one JSON line as `measure` does.

    python -m benchmarks.pretrained_peers STORIES.csv.gz --peer=transformers --precision=float32

transformers trains LoRA of rank 8 with peft, and decodes with no adapter, as after merging one.
CTranslate2 only decodes, and also takes --precision=int8.
"""

import csv
import gzip
import itertools
import json
import pathlib
import resource
import statistics
import timeit
from collections.abc import Callable
from typing import Any

import torch
import transformers
from absl import app, flags, logging

from benchmarks.job import PRETRAINED_BATCH, PRETRAINED_TRAIN_BATCH, SENTENCES, TEMPERATURE, WORDS

_PEER = flags.DEFINE_enum("peer", "transformers", ["transformers", "ctranslate2"], "The library.")
_PRECISION = flags.DEFINE_string("precision", "float32", "Of the weights.")
_BASE = flags.DEFINE_string("base", "HuggingFaceTB/SmolLM2-360M", "A Hub name or a folder.")
_DEVICE = flags.DEFINE_string("device", "cpu", "Or cuda.")
_STEPS = flags.DEFINE_integer("steps", 3, "Timed repeats, after one that warms up.")
TOKENS = SENTENCES * WORDS


def timed(work: Callable[[], object]) -> float:
    return statistics.median(timeit.repeat(work, number=1, repeat=_STEPS.value + 1)[1:])


def time_decoding(write: Callable[[list[str]], object], prompts: list[str]) -> dict[str, float]:
    return {
        "decode_stories_per_s": len(prompts) / timed(lambda: write(prompts)),
        "one_story_ms": 1000 * timed(lambda: write(prompts[:1])),
    }


def with_transformers(tokenizer: Any, prompts: list[str], texts: list[str]) -> dict[str, float]:
    import peft

    model = transformers.AutoModelForCausalLM.from_pretrained(_BASE.value, dtype=_PRECISION.value)
    model.to(_DEVICE.value)

    def encoded(some: list[str]) -> Any:
        return tokenizer(some, return_tensors="pt", padding=True).to(_DEVICE.value)

    options = {"do_sample": True, "temperature": TEMPERATURE, "top_k": 0, "pad_token_id": 0}
    options |= {"min_new_tokens": TOKENS, "max_new_tokens": TOKENS}
    result = time_decoding(lambda some: model.generate(**encoded(some), **options).cpu(), prompts)

    adapted = peft.get_peft_model(model, peft.LoraConfig(r=8, target_modules="all-linear"))
    optimizer = torch.optim.Adam([x for x in adapted.parameters() if x.requires_grad], fused=True)
    batch = encoded(texts)
    labels = batch.input_ids.masked_fill(batch.attention_mask == 0, -100)

    def train() -> float:
        loss = adapted(**batch, labels=labels, use_cache=False).loss
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
        return loss.item()

    return result | {"train_stories_per_s": len(texts) / timed(train)}


def with_ctranslate2(tokenizer: Any, prompts: list[str], folder: pathlib.Path) -> dict[str, float]:
    import ctranslate2

    if not folder.exists():
        ctranslate2.converters.TransformersConverter(_BASE.value).convert(str(folder))
    generator = ctranslate2.Generator(str(folder), _DEVICE.value, compute_type=_PRECISION.value)
    options = {"sampling_topk": 0, "sampling_temperature": TEMPERATURE}
    options |= {"min_length": TOKENS, "max_length": TOKENS, "include_prompt_in_result": False}
    return time_decoding(
        lambda some: generator.generate_batch([*map(tokenizer.tokenize, some)], **options), prompts
    )


def main(argv: list[str]) -> None:
    logging.set_verbosity(logging.WARNING)
    transformers.logging.disable_progress_bar()
    torch.set_flush_denormal(True)
    with gzip.open(argv[1], "rt", encoding="utf-8", newline="") as file:
        rows = list(itertools.islice(csv.reader(file), 1, PRETRAINED_BATCH + 1))
    tokenizer = transformers.AutoTokenizer.from_pretrained(_BASE.value, padding_side="left")
    tokenizer.pad_token = tokenizer.eos_token
    prompts = [f"Title: {row[1]}\n" for row in rows]
    if _PEER.value == "transformers":
        texts = [x + " ".join(row[2:]) for x, row in zip(prompts, rows, strict=True)]
        result = with_transformers(tokenizer, prompts, texts[:PRETRAINED_TRAIN_BATCH])
    else:
        converted = pathlib.Path(argv[1]).with_name("ctranslate2")
        result = with_ctranslate2(tokenizer, prompts, converted)
    result["peak_rss_mb"] = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss // 1024
    print(json.dumps(result))


if __name__ == "__main__":
    app.run(main)
