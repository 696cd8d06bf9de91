"""A tiny random base on disk, and Llama again in float64 NumPy."""

import json

import numpy as np
import safetensors.numpy
import tokenizers

from tests.helpers import DEMO

LLAMA3 = {
    "rope_type": "llama3",
    "factor": 8,
    "low_freq_factor": 1,
    "high_freq_factor": 4,
    "original_max_position_embeddings": 32,
}
CONFIG = {
    "model_type": "llama", "vocab_size": 610, "hidden_size": 24, "intermediate_size": 40,
    "num_hidden_layers": 2, "num_attention_heads": 4, "num_key_value_heads": 2, "head_dim": 8,
    "max_position_embeddings": 512, "rms_norm_eps": 1e-5, "rope_theta": 100.0,
    "rope_scaling": LLAMA3, "tie_word_embeddings": False, "bos_token_id": 0,
}  # fmt: skip
LAYER = {
    "input_layernorm": (24,), "post_attention_layernorm": (24,), "self_attn.q_proj": (32, 24),
    "self_attn.k_proj": (16, 24), "self_attn.v_proj": (16, 24), "self_attn.o_proj": (24, 32),
    "mlp.gate_proj": (40, 24), "mlp.up_proj": (40, 24), "mlp.down_proj": (24, 40),
}  # fmt: skip


def tensors():
    shapes = {f"model.layers.{i}.{name}": x for i in range(2) for name, x in LAYER.items()}
    shapes |= {"model.embed_tokens": (610, 24), "lm_head": (610, 24), "model.norm": (24,)}
    rng = np.random.default_rng(0)
    return {
        f"{name}.weight": rng.normal(len(x) == 1, 0.9 if name == "lm_head" else 0.2, x).astype("f4")
        for name, x in shapes.items()
    }


def write_base(folder):
    """In two shards, with an untied output, Llama 3's rope scaling and unused rows."""
    tokenizer = tokenizers.ByteLevelBPETokenizer()
    text = DEMO.read_text().replace(",", " ").splitlines()
    tokenizer.train_from_iterator(text, 600, show_progress=False, special_tokens=["<|endoftext|>"])
    tokenizer.save(str(folder / "tokenizer.json"))
    (folder / "config.json").write_text(json.dumps(CONFIG))
    homes = {name: f"model-{i % 2}.safetensors" for i, name in enumerate(tensors())}
    for shard in set(homes.values()):
        own = {name: x for name, x in tensors().items() if homes[name] == shard}
        safetensors.numpy.save_file(own, folder / shard, {"format": "pt"})
    index = {"metadata": {}, "weight_map": homes}
    (folder / "model.safetensors.index.json").write_text(json.dumps(index))
    return str(folder)


def logits(ids):
    return states(ids) @ np.float64(tensors()["lm_head.weight"]).T


def states(ids, middle=lambda x: x):
    """`middle` changes the states between the two layers."""
    w = {name[:-7].removeprefix("model."): np.float64(x) for name, x in tensors().items()}

    def norm(x, name):
        return x / np.sqrt((x**2).mean(1, keepdims=True) + 1e-5) * w[name]

    def slowed(frequency):
        wavelength = 2 * np.pi / frequency
        if wavelength < 32 / 4:
            return frequency
        smooth = 0 if wavelength > 32 / 1 else (32 / wavelength - 1) / (4 - 1)
        return (1 - smooth) * frequency / 8 + smooth * frequency

    def rotated(x):
        angles = np.outer(range(len(x)), [slowed(100 ** (-i / 4)) for i in range(4)])
        turned = (x[:, :4] + 1j * x[:, 4:]) * np.exp(1j * angles)
        return np.hstack([turned.real, turned.imag])

    x = w["embed_tokens"][ids]
    for at in ("layers.0.", "layers.1."):
        x = middle(x) if at == "layers.1." else x
        h, reads = norm(x, at + "input_layernorm"), []
        q, k, v = ((h @ w[f"{at}self_attn.{n}_proj"].T).reshape(len(x), -1, 8) for n in "qkv")
        for head in range(4):
            odds = np.tril(np.exp(rotated(q[:, head]) @ rotated(k[:, head // 2]).T / np.sqrt(8)))
            reads.append(odds / odds.sum(1, keepdims=True) @ v[:, head // 2])
        x = x + np.hstack(reads) @ w[at + "self_attn.o_proj"].T
        h = norm(x, at + "post_attention_layernorm")
        gate, up = h @ w[at + "mlp.gate_proj"].T, h @ w[at + "mlp.up_proj"].T
        x = x + (gate / (1 + np.exp(-gate)) * up) @ w[at + "mlp.down_proj"].T
    return norm(x, "norm")
