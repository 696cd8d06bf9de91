"""Writing the gaps of stories whose other sentences, keywords and latents are given."""

from collections.abc import Iterator, Sequence

import jax
import numpy as np
from jaxtyping import Float

from storyvae.models.build import Model
from storyvae.models.folder import Description
from storyvae.probing.encoded import Encoded, batches, room_for
from storyvae.sampling.choice import Chooser
from storyvae.sampling.prompts import Outline, pack
from storyvae.sampling.sampler import write_stories
from storyvae.spec import Decoding
from storyvae.types import EOS, PAD, Params

_SENTENCES_AT_ONCE = 640
_SAMPLE = 1  # `generate` writes sample 0, and a redrawn sentence must not get the same z.
_write = jax.jit(write_stories, static_argnums=0)


class Rewriter:
    def __init__(self, description: Description, model: Model, params: Params) -> None:
        self._description, self._model, self._params = description, model, params

    def __call__(
        self,
        stories: Sequence[Encoded],
        latents: Sequence[Float[np.ndarray, "S Z"]] | None,
        decoding: Decoding,
        seed: int,
    ) -> Iterator[Encoded]:
        """A gap is an empty line, a keyword of 0, or NaN in a latent."""
        spec = self._description.spec
        choose = Chooser.of(decoding, words=self._description.vocabulary.words)
        rooms = [room_for(len(story.lines), self._description) for story in stories]
        for run, size in batches(rooms, _SENTENCES_AT_ONCE):
            some, count = stories[run], rooms[run.start]
            outlines = [
                Outline(title, (seed, i, _SAMPLE), [*lines, *[[EOS]] * (count - len(lines))], plan)
                for i, (title, lines, plan) in enumerate(some, run.start)
            ]
            prompts = pack(outlines, size, count, decoding.max_tokens)
            if spec.latent_size:
                given = np.full((size, count, spec.latent_size), np.nan, np.float32)
                for i, z in enumerate(latents[run] if latents else ()):
                    given[i, : len(z)] = z
                prompts = prompts._replace(latents=given)  # type: ignore[arg-type]
            written = _write(self._model, self._params, choose, prompts)
            for story, lines, plan in zip(some, *jax.device_get(written), strict=False):
                own = slice(len(story.lines))
                yield Encoded(
                    story.title,
                    [line[line != PAD].tolist() for line in lines[own]],
                    plan[own].tolist() if spec.planner else [],
                )
