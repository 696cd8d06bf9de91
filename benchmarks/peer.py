"""`as2s` at paper scale beside the same job in eole, in real target tokens a second.

    python -m benchmarks.peer --data=PREPARED --eole=VENV/bin/eole

eole translates each line of a story into the next: 400 pairs a step, which is our 80 stories. It
decodes 80 sentences of 12 words at once. Its encoder has half our width in each direction, as it
must match its decoder, so it has less arithmetic to do.
"""

import json
import os
import pathlib
import re
import statistics
import subprocess
import sys
import tempfile

import numpy as np
from absl import app, flags

from benchmarks.job import BATCH, SENTENCES, WORDS
from benchmarks.rounds import allocator_settings, module, output_of
from benchmarks.speed_page import timing_rows
from storyvae.configs.presets import preset_config
from storyvae.data.corpus import Corpus

_EOLE = flags.DEFINE_string("eole", None, "The eole command of its own environment.", required=True)
_DATA = flags.DEFINE_string("data", None, "A prepared folder.", required=True)
_ROUNDS = flags.DEFINE_integer("rounds", 3, "Turns for each side.")
_STEPS = flags.DEFINE_integer("steps", 3, "Timed steps in a turn.")
_SPECIALS = 4


def write_job(folder: pathlib.Path, corpus: Corpus, steps: int) -> None:
    """eole's data and config. Words are written as their ids, so both see the same tokens."""
    sizes = preset_config("as2s", "paper").model
    stories = corpus.train.padded(np.arange(BATCH * steps), corpus.train.shape, sizes.vocab_size)
    texts = {"source": stories[:, :-1], "target": stories[:, 1:]}
    for name, lines in texts.items():
        rows = (row[row > 0][:-1] for row in lines.reshape(-1, lines.shape[-1]))
        (folder / name).write_text("".join(" ".join(map(str, row)) + "\n" for row in rows))
    (folder / "words").write_text("".join(f"{i}\t1\n" for i in range(_SPECIALS, sizes.vocab_size)))
    recurrent = {"rnn_type": "GRU", "layers": 1, "hidden_size": sizes.hidden_size}
    config = {
        "src_vocab": "words",
        "share_vocab": True,
        "src_vocab_size": sizes.vocab_size,
        "tgt_vocab_size": sizes.vocab_size,
        "data": {"stories": {"path_src": "source", "path_tgt": "target"}},
        "report_every": 1,
        "seed": 1,
        "model": {
            "architecture": "custom",
            "hidden_size": sizes.hidden_size,
            "share_embeddings": True,
            "embeddings": {"word_vec_size": sizes.embed_size, "position_encoding_type": None},
            "encoder": recurrent | {"encoder_type": "brnn"},
            "decoder": recurrent | {"decoder_type": "rnn", "global_attention": "mlp"},
        },
        "training": {
            "model_path": "model",
            "batch_type": "sents",
            "batch_size": BATCH * SENTENCES,
            "bucket_size": BATCH * SENTENCES * steps,
            "train_steps": steps,
            "save_checkpoint_steps": steps,
            "optim": "adam",
            "learning_rate": 0.001,
            "max_grad_norm": 5,
            "dropout": [0],
            "attention_dropout": [0],
            "num_workers": 0,
            "compute_dtype": "fp32",
            "self_attn_backend": "pytorch",
        },
    }
    (folder / "job.yaml").write_text(json.dumps(config))


def eole(folder: pathlib.Path, *arguments: str) -> str:
    run = subprocess.run(
        [_EOLE.value, *arguments],
        cwd=folder,
        env=os.environ | allocator_settings(),
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        text=True,
    )
    if run.returncode:
        sys.exit(run.stdout)
    return run.stdout


def measure_eole(corpus: Corpus, steps: int) -> dict[str, float]:
    """The rates that eole itself reports, without its first step and its loading."""
    with tempfile.TemporaryDirectory() as scratch:
        folder = pathlib.Path(scratch)
        write_job(folder, corpus, steps + 1)
        rates = re.findall(r"/ *(\d+) tok/s", eole(folder, "train", "-config", "job.yaml"))
        options = f"-beam_size 1 -min_length {WORDS} -max_length {WORDS} -max_length_ratio 0"
        options += f" -batch_type sents -batch_size {BATCH} -compute_dtype fp32 -report_time"
        files = "-model_path model -src source -output written"
        log = eole(folder, "predict", *files.split(), *options.split())
        seconds = re.findall(r"(?:Step 0 time|time including all) \(s\): ([\d.]+)", log)
        written = len((folder / "written").read_text().split())
    return {
        "train_tokens_per_s": statistics.median(map(float, rates[1:])),
        "decode_tokens_per_s": written / sum(map(float, seconds)),
    }


def main(argv: list[str]) -> None:
    ours, theirs = [], []
    own = f"--data={_DATA.value}", f"--steps={_STEPS.value}", "--preset=as2s,paper", *argv[1:]
    for _ in range(_ROUNDS.value):
        ours.append(output_of("as2s", module("measure", *own), {}))
        theirs.append(measure_eole(Corpus.open(_DATA.value), _STEPS.value))
    print(*timing_rows({"as2s": {"storyvae": ours, "eole": theirs}}), sep="\n")


if __name__ == "__main__":
    app.run(main, flags_parser=lambda argv: flags.FLAGS(argv, known_only=True))
