"""Model-made stand-ins for human ratings: a language model's fluency, an embedder's consistency.

They need the `stand-ins` extra, and this is the only file that imports PyTorch.
"""

import pathlib
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np
from jaxtyping import Float
from tqdm import tqdm

from storyvae.errors import UserError
from storyvae.evaluation.results import Result
from storyvae.evaluation.systems import System
from storyvae.evaluation.uniform import Speller
from storyvae.metrics import resampling

TITLES = 100  # Among which a story must find its own.
_TOKENS_AT_ONCE, _MOST_TOKENS = 1024, 512


class StandIns:
    """Each model is a name on the Hugging Face Hub, or a folder."""

    def __init__(self, language_model: str, embedder: str) -> None:
        try:
            import torch
            import transformers
        except ImportError:
            raise UserError(
                "the stand-ins need PyTorch and Transformers; in a clone, run "
                'pip install ".[stand-ins]".'
            ) from None
        transformers.logging.set_verbosity_error()
        transformers.logging.disable_progress_bar()
        self._torch = torch
        self._names = ",".join(pathlib.Path(name).name for name in (language_model, embedder))

        def load(kind: Any, name: str) -> tuple[Any, Any]:
            try:
                model = kind.from_pretrained(name, use_safetensors=True).requires_grad_(False)
                return transformers.AutoTokenizer.from_pretrained(name), model
            except (OSError, ValueError):
                raise UserError(
                    f"the model {name} did not load; check the name and the connection, or give a "
                    "folder with safetensors weights."
                ) from None

        self._reader = load(transformers.AutoModelForCausalLM, language_model)
        self._embedder = load(transformers.AutoModel, embedder)

    def surprise(self, texts: Sequence[str]) -> Float[np.ndarray, "2 texts"]:
        """Each text's nats under the language model, and its count of that model's tokens."""
        (tokenizer, model), found = self._reader, np.zeros((2, len(texts)))
        pieces = tokenizer(list(texts), add_special_tokens=False)["input_ids"]
        for rows, ids, real in self._batches([[tokenizer.eos_token_id, *x] for x in pieces]):
            logits = model(input_ids=ids, attention_mask=real).logits[:, :-1]
            nats = logits.logsumexp(2) - logits.gather(2, ids[:, 1:, None])[..., 0]
            found[:, rows] = (nats * real[:, 1:]).sum(1).tolist(), real[:, 1:].sum(1).tolist()
        return found

    def embed(self, texts: Sequence[str]) -> Float[np.ndarray, "texts E"]:
        """The mean of the tokens' states, at length 1."""
        tokenizer, model = self._embedder
        vectors = np.zeros((len(texts), model.config.hidden_size))
        for rows, ids, real in self._batches(tokenizer(list(texts))["input_ids"]):
            states = model(input_ids=ids, attention_mask=real).last_hidden_state
            vectors[rows] = (states * real[..., None]).sum(1).float().numpy()
        return vectors / np.linalg.norm(vectors, axis=1, keepdims=True)

    def add_to(self, result: Result, system: System, limit: int) -> None:
        """Scores the first story for each of the first `limit` titles, or of all if that is 0."""
        rows, first = system.references[: limit or None], system.first_samples()
        spell = Speller(system.references)
        texts = [spell(first[row.id].sentences) for row in rows]
        kept = resampling.halves(len(system.references))[:, : len(rows)]
        kept = kept if len(rows) >= resampling.FEWEST_TITLES else kept[:1]

        titles, own = np.unique([spell([row.title]).lower() for row in rows], return_inverse=True)
        nearness = self.embed(texts) @ self.embed(titles.tolist()).T
        fit = nearness[np.arange(len(rows)), own]
        scores = {
            "stand_in_perplexity": np.exp(resampling.ratio(kept, *self.surprise(texts))),
            "stand_in_title_similarity": 100 * resampling.ratio(kept, fit, np.ones(())),
        }
        if len(titles) >= TITLES:
            wins = chance_of_winning((nearness < fit[:, None]).sum(1), len(titles) - 1)
            scores["stand_in_on_title"] = 100 * resampling.ratio(kept, wins, np.ones(()))
        result.add(scores)
        result.signature["stand_ins"] = f"{len(rows)},{self._names}"

    def _batches(self, pieces: list[list[int]]) -> Iterator[tuple[list[int], Any, Any]]:
        """Rows of similar length, with padded ids and a mask. A long text is cut."""
        pieces = [ids[:_MOST_TOKENS] for ids in pieces]
        waiting = sorted(range(len(pieces)), key=lambda i: -len(pieces[i]))
        with tqdm(total=len(pieces), desc="stand-ins", leave=False, disable=None) as bar:
            while waiting:
                width = len(pieces[waiting[0]])
                rows, waiting = (
                    waiting[: _TOKENS_AT_ONCE // width],
                    waiting[_TOKENS_AT_ONCE // width :],
                )
                ids = self._torch.tensor(
                    [pieces[i] + [-1] * (width - len(pieces[i])) for i in rows]
                )
                yield rows, ids.clamp(min=0), (ids >= 0).long()
                bar.update(len(rows))


def chance_of_winning(beaten: Float[np.ndarray, " N"], others: int) -> Float[np.ndarray, " N"]:
    """That 99 rivals, drawn from all the `others`, are all among those that a title has beaten."""
    drawn = np.arange(TITLES - 1)
    return np.prod(np.maximum(beaten[:, None] - drawn, 0) / (others - drawn), axis=1)
