"""Both papers' equations in float64 NumPy, one story, sentence and word at a time.

It shares no code with the package, and knows nothing of padding or batches.
"""

import collections

import numpy as np

BOS, EOS = 2, 3


def sigmoid(x):
    return 1 / (1 + np.exp(-x))


def log_softmax(x):
    return x - np.logaddexp.reduce(x)


def linear(p, *inputs):
    return np.concatenate(inputs) @ p["kernel"] + p["bias"]


def gru(p, h, x):
    w_r, w_u, w_n = np.split(p["input"], 3, 1)
    u_r, u_u, u_n = np.split(p["state"], 3, 1)
    b_r, b_u, b_n = np.split(p["bias"], 3)
    r, u = sigmoid(x @ w_r + h @ u_r + b_r), sigmoid(x @ w_u + h @ u_u + b_u)
    return u * h + (1 - u) * np.tanh(x @ w_n + b_n + r * (h @ u_n + p["candidate_bias"]))


def bi_gru(p, vectors):
    def run(weights, xs):
        states = [np.zeros(len(weights["state"]))]
        for x in xs:
            states.append(gru(weights, states[-1], x))
        return np.array(states[1:])

    forward, backward = run(p["forward"], vectors), run(p["backward"], vectors[::-1])
    return np.hstack([forward, backward[::-1]]), np.concatenate([forward[-1], backward[-1]])


def attention(p, s, states):  # Eq. 6.
    scores = np.array(
        [p["score"] @ np.tanh(h @ p["key"] + p["bias"] + s @ p["query"]) for h in states]
    )
    return np.exp(log_softmax(scores))


class Guide:
    """Ours. `kinds` is a list of words for each kind of cue."""

    def __init__(self, p, table, kinds):
        self.p, self.table = p, table
        self.kinds = [[word for word in words if word > EOS] for words in kinds]
        self.summary = np.concatenate(
            [table[words].sum(0) / np.sqrt(max(len(words), 1)) for words in self.kinds]
        )

    def feed(self, said, z):
        covered = [any(word in said for word in words) for words in self.kinds]
        steer = linear(self.p["steer"], self.summary, z)
        return self.table[said[-1]] + steer + linear(self.p["coverage"], covered)

    def logits(self, s, x, said, output, bias):
        p, size, count = self.p, self.table.shape[1], len(self.kinds)
        s = s + linear(p["down"], np.maximum(linear(p["up"], s, x), 0))
        if "query" not in p:
            return output @ s + bias
        query, of_kind, if_said = np.split(linear(p["query"], s), [size, size + count])
        mass = np.exp(log_softmax(output @ s + bias))
        for k, words in enumerate(self.kinds):
            for w in words:
                mass[w] += np.exp(query @ self.table[w] + of_kind[k] + if_said[k] * (w in said) - 5)
        return np.log(mass / mass.sum())


def score_plan(p, spec, title, plan):
    """The planner's nats, and its logits for each keyword."""
    table, own = p["embedding"], p["planner"]
    h = memory = np.zeros(spec.hidden_size)
    if spec.planner == "direct":
        h, memory = np.split(linear(own["start"], bi_gru(own["encoder"], table[title])[1]), 2)
    nats, all_logits = 0.0, []
    guide = Guide(own["guide"], table, [title]) if spec.planner == "guided" else None
    output, bias = p.get("plan_table", table), p["plan_bias"]
    for t, target in enumerate(plan):
        said = [BOS, *plan[:t]]
        x = guide.feed(said, []) if guide else table[said[-1]]
        gates = np.concatenate([x, h]) @ own["lstm"]["gates"] + own["lstm"]["bias"]
        i, f, o, g = np.split(gates, 4)
        memory = sigmoid(f) * memory + sigmoid(i) * np.tanh(g)
        h = sigmoid(o) * np.tanh(memory)
        all_logits.append(guide.logits(h, x, said, output, bias) if guide else output @ h + bias)
        nats -= log_softmax(all_logits[-1])[target]
    return nats, all_logits


def score_story(p, spec, story, noise, plan=(), from_prior=False, seen=None):
    """Returns (reconstruction, KL, bag of words, plan) and the logits of each sentence's tokens.

    `seen` is a dict of lists, which collects what is computed along the way.
    """
    seen = collections.defaultdict(list) if seen is None else seen
    table = p["embedding"]
    reconstruction = kl = bag = 0.0
    all_logits = []
    for i in range(1, len(story)):
        source = {
            "previous": story[i - 1],
            "history": [word for line in story[:i] for word in line][-spec.history_size :],
            "title": [*story[0], *plan],
        }[spec.reads]
        previous, c = bi_gru(p["encoder"], table[source])
        guide = None
        if spec.guide_size:
            written = [word for line in story[1:i] for word in line[:-1]][-spec.history_size :]
            title = ([w for w in story[0] if (w in written) == used] for used in (False, True))
            guide = Guide(p["guide"], table, [plan[i - 1 : i], *title, written])
            c = c + linear(p["hint"], guide.summary, np.eye(8)[min(i - 1, 7)])
        elif spec.planner and spec.reads != "title":
            c = np.concatenate([c, bi_gru(p["encoder"], table[[plan[i - 1]]])[1]])
        z = np.zeros(0)
        if spec.latent_size:
            x = bi_gru(p["encoder"], table[story[i]])[1]
            mu, log_var = np.split(linear(p["recognition"]["out"], x, c), 2)  # Eq. 3.
            hidden = np.tanh(linear(p["prior"]["hidden"], c))
            mu_p, log_var_p = np.split(linear(p["prior"]["out"], hidden), 2)  # Eq. 4.
            sd, sd_p = np.exp(log_var / 2), np.exp(log_var_p / 2)
            kl += np.sum(np.log(sd_p / sd) + (sd**2 + (mu - mu_p) ** 2) / (2 * sd_p**2) - 0.5)
            seen["gaussians"].append((mu, sd, mu_p, sd_p))
            z = mu_p + sd_p * noise[i - 1] if from_prior else mu + sd * noise[i - 1]
            hidden = np.tanh(linear(p["bag_hidden"], z, c))
            bag -= log_softmax(p.get("bag_table", table) @ hidden + p["bag_bias"])[
                story[i][:-1]
            ].sum()

        earlier = story[0 if spec.title_in_cache else 1 : i - 1]
        cache = [word for line in earlier for word in line if word != EOS]
        cache = cache[-spec.cache_size :] if spec.cache_size else []
        cached = bi_gru(p["cache_encoder"], table[cache])[0] if cache else None

        if i == 1 or spec.reads != "title":
            s = linear(p["start"], z, c)  # Eq. 5.
        all_logits.append([])
        output, bias = p.get("output_table", table), p["output_bias"]
        for t, target in enumerate(story[i]):
            said, read = [BOS, *story[i][:t]], np.zeros(0)
            if spec.attention_size:
                seen["attention", i].append(attention(p["attention"], s, previous))
                read = seen["attention", i][-1] @ previous
            if cache:
                seen["cache_attention", i].append(attention(p["cache_attention"], s, cached))
                from_cache = seen["cache_attention", i][-1] @ cached
                u, v, w = np.split(p["gate"], [len(s), 3 * len(s)])
                gate = sigmoid(s @ u + read @ v + from_cache @ w)  # Eq. 7.
                seen["gate", i].append(gate)
                read = (1 - gate) * from_cache + gate * read  # Eq. 8.
            x = guide.feed(said, z) if guide else table[said[-1]]
            s = gru(p["decoder"], s, np.concatenate([x, read]))
            logits = guide.logits(s, x, said, output, bias) if guide else output @ s + bias
            all_logits[-1].append(logits)
            reconstruction -= log_softmax(all_logits[-1][-1])[target]
    planning = score_plan(p, spec, story[0], plan)[0] if spec.planner else 0
    return np.array([reconstruction, kl, bag, planning]), all_logits
