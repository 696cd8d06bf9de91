"""Random stories and a random base, so that a check needs no download."""

import json
import pathlib
import string

import numpy as np
import safetensors.numpy
import tokenizers

# Width, MLP's width, layers, heads, key-value heads and tokens. Two are SmolLM2's shapes.
BASE_SHAPES = {
    "tiny": (32, 64, 2, 4, 2, 1000),
    "paper": (960, 2560, 32, 15, 5, 49_152),
    "1.7B": (2048, 8192, 24, 32, 32, 49_152),
}


def write_stories(path: pathlib.Path, count: int) -> None:
    """With ROCStories' lengths, and words by Zipf's law."""
    rng, ranks = np.random.default_rng(0), np.arange(1, 60_001)
    words = ["".join(x) for x in rng.choice([*string.ascii_lowercase], (len(ranks), 5))]
    drawn = iter(rng.choice(words, 100 * count, p=1 / ranks / (1 / ranks).sum()))

    def line(length: int) -> str:
        return " ".join(next(drawn) for _ in range(length)).capitalize()

    with path.open("w") as file:
        for lengths in 2 + rng.binomial(16, 0.43, (count, 5)):
            print(
                json.dumps({"title": line(2), "sentences": [line(n) + "." for n in lengths]}),
                file=file,
            )


def write_base(
    folder: pathlib.Path, stories: pathlib.Path, scale: str, empty: bool = False
) -> None:
    """An `empty` one has no weights, which is enough to compile for."""
    size, mlp, layers, heads, kv_heads, tokens = BASE_SHAPES[scale]
    folder.mkdir()
    tokenizer = tokenizers.ByteLevelBPETokenizer()
    tokenizer.train([str(stories)], tokens, min_frequency=1, show_progress=False)
    tokenizer.save(str(folder / "tokenizer.json"))
    config = {"vocab_size": tokens, "hidden_size": size, "intermediate_size": mlp}
    config |= {"num_hidden_layers": layers, "num_attention_heads": heads}
    config |= {"num_key_value_heads": kv_heads, "tie_word_embeddings": True}
    (folder / "config.json").write_text(json.dumps(config))

    shapes: dict[str, tuple[int, ...]] = {"embed_tokens": (tokens, size), "norm": (size,)}
    for at in (f"layers.{i}." for i in range(layers)):
        shapes |= {f"{at}{x}_layernorm": (size,) for x in ("input", "post_attention")}
        shapes |= {f"{at}self_attn.{x}_proj": (size, size) for x in "qo"}
        shapes |= {f"{at}self_attn.{x}_proj": (size // heads * kv_heads, size) for x in "kv"}
        shapes |= {f"{at}mlp.{x}_proj": (mlp, size) for x in ("gate", "up")}
        shapes[f"{at}mlp.down_proj"] = size, mlp
    rng = np.random.default_rng(0)
    weights = {
        f"model.{name}.weight": rng.normal(len(x) == 1, size**-0.5, x).astype(np.float16)
        for name, x in shapes.items()
        if not empty
    }
    safetensors.numpy.save_file(weights, folder / "model.safetensors")
