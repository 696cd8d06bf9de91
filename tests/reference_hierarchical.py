"""Hierarchical in float64 NumPy, one story and position at a time.

It shares no code with the package, and knows nothing of padding, batches or caches.
"""

import numpy as np


def sigmoid(x):
    return 1 / (1 + np.exp(-x))


def glu(x):
    return x[: len(x) // 2] * sigmoid(x[len(x) // 2 :])


def linear(p, x):
    return x @ p["kernel"] + p["bias"]


def layer_norm(p, x):
    return (x - x.mean()) / np.sqrt(x.var() + 1e-6) * p["scale"] + p["bias"]


def attend(query, keys, values):
    scores = np.array([query @ key for key in keys]) / np.sqrt(len(query))
    return np.exp(scores - np.logaddexp.reduce(scores)) @ np.array(values)


def convolve(p, xs, t, offsets):
    taps = np.split(p["window"]["kernel"], len(offsets))
    inside = [xs[t + o] @ tap for o, tap in zip(offsets, taps, strict=True) if 0 <= t + o < len(xs)]
    return glu(sum(inside) + p["window"]["bias"])


def close_block(p, x, y):
    return (y + (x if len(x) == len(y) else linear(p["residual"], x))) / np.sqrt(2)


def encode(p, spec, title):
    embedded = [p["embedding"][word] + p["title_positions"][t] for t, word in enumerate(title)]
    xs = [linear(p["encoder"]["entry"], e) for e in embedded]
    for i in range(len(spec.encoder_widths)):
        block = p["encoder"][f"block_{i}"]
        xs = [close_block(block, x, convolve(block, xs, t, (-1, 0, 1))) for t, x in enumerate(xs)]
    keys = [linear(p["encoder"]["exit"], x) for x in xs]
    return keys, [(key + e) / np.sqrt(2) for key, e in zip(keys, embedded, strict=True)]


def gated(p, network, x):
    def layer(i, x):
        return x @ p[f"kernel_{i}"][:, network] + p[f"bias_{i}"][network]

    return layer(2, glu(layer(1, glu(layer(0, x)))))


def self_attend(p, heads, xs, t):
    reads = []
    for head in range(heads):
        query, seen = gated(p, head, xs[t]), [xs[u] for u in range(t) if u % (head + 1) == 0]
        keys = [gated(p, heads + 2 * head, x) for x in seen]
        values = [gated(p, heads + 2 * head + 1, x) for x in seen]
        nothing = np.zeros(len(query))
        reads.append(attend(query, [nothing, *keys], [nothing, *values]))
    return linear(p["out"], np.concatenate(reads))


def network(p, spec, title, words):
    keys, values = encode(p, spec, title)
    embedded = [p["embedding"][word] + p["story_positions"][t] for t, word in enumerate(words)]
    xs = [linear(p["entry"], e) for e in embedded]
    for i in range(len(spec.decoder_widths)):
        block, informed, outputs = p[f"block_{i}"], [], []
        for t, e in enumerate(embedded):
            y = convolve(block["convolution"], xs, t, (-3, -2, -1, 0))
            query = linear(block["title"]["query"], y) + e
            read = attend(query, keys, values) if keys else np.zeros(len(e))
            informed.append(y + linear(block["title"]["out"], read))
            y = informed[t] + self_attend(block["story"], spec.heads, informed, t)
            outputs.append(close_block(block["convolution"], xs[t], layer_norm(block["norm"], y)))
        xs = outputs
    return [linear(p["exit"], x) for x in xs]


def fuse(p, first, second):
    gates = np.split(sigmoid(linear(p["gates"], np.concatenate([first, second]))), 2)
    x = np.concatenate([gates[0] * first, gates[1] * second])
    x = glu(layer_norm(p["norm_0"], linear(p["linear_0"], x)))
    x = glu(layer_norm(p["norm_1"], linear(p["linear_1"], x)))
    return layer_norm(p["norm_2"], linear(p["linear_2"], x))


def features(p, spec, title, words):
    """What the output layer reads after each word."""
    states = network(p["first"], spec, title, words)
    if spec.fusion:
        second = network(p["second"], spec, title, words)
        states = [fuse(p["fusion"], a, b) for a, b in zip(states, second, strict=True)]
    return np.array(states)


def logits(p, spec, title, words):
    last = p["second" if spec.fusion else "first"]
    return features(p, spec, title, words) @ last["output_table"].T + last["output_bias"]
