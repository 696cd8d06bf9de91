"""The axis legend, and the aliases that every layer shares.

    B  stories              N  rows: sentences of all stories, flattened
    S  sentences a story    L  lines a story: the title and S sentences
    T  tokens a line        M  tokens in a cache or an attention memory
    V  vocabulary           E  embedding
    H  hidden state         C  encoder state: both directions, 2H
    A  attention            Z  latent
    K  tokens a keyword     W  tokens in a line that may be a whole story

A line of word ids ends with EOS and is padded with PAD. A line that is absent is all PAD.
"""

from typing import Any, TypeAlias

PAD, UNK, BOS, EOS = range(4)

PyTree: TypeAlias = Any
Params: TypeAlias = dict[str, Any]
