"""usage: storyvae generate [--model=DIR] (--title=TEXT | --titles=FILE) [--out=FILE.jsonl]

Writes stories, in the order of the titles. With --out they go to a JSON Lines file, and a job that
was killed resumes when run again. Without it they are printed. A story depends on --seed and its
title's position, not on --batch_size. A decoding flag that is left out takes the model's own
setting, which its model.json holds.
"""

import contextlib
import dataclasses
import hashlib
import logging
import sys
from collections.abc import Iterable

from absl import flags

from storyvae.cli import common
from storyvae.errors import UserError
from storyvae.runtime import startup
from storyvae.spec.decoding import DECODINGS, Decoding, Request
from storyvae.spec.execution import PRECISIONS, Execution
from storyvae.version import __version__

_LOG = logging.getLogger(__name__)
_FEW_STORIES = 4
_DECODING_HELP = {
    "temperature": "0 takes the likeliest word; above 0 samples.",
    "top_k": "Sample among this many likeliest words. 0: all.",
    "top_p": "Sample among the likeliest words that hold this much probability.",
    "latent_temperature": "Scales the spread of z. 0 takes the prior's mean.",
    "block_ngrams": "Never repeat a run of this many tokens in a story. 0: off.",
    "min_tokens": "The fewest tokens in a sentence.",
    "max_tokens": "The most tokens in a sentence.",
    "beam_size": "Search this many beams for each sentence. 1: off.",
    "plan_temperature": "0 takes the likeliest keyword; above 0 samples.",
    "sentences": "Write exactly this many sentences. 0: as the training stories had.",
    "rarity": "Favours rare words that the story does not hold yet. 0: off.",
    "plan_rarity": "Favours rare keywords. 0: off.",
    "stop_penalty": "Nats against ending a sentence. 0: off.",
    "name_temperature": "Draw each new name at this temperature. 0: like any other word.",
    "first_temperature": "Draw a story's first word at this temperature. 0: like any other.",
    "best_of": "Write this many drafts of each story, and keep the best. 1: off.",
}


def define_flags(values: flags.FlagValues) -> None:
    common.define_path(
        values,
        "model",
        "smol-360m, smol-1.7b, a workdir, an export or hf://OWNER/NAME. "
        "Default: the embedded model.",
    )
    flags.DEFINE_string("title", None, "One title.", values)
    common.define_path(
        values,
        "titles",
        "Any file that `prepare` reads, or a text file with one title a line.",
    )
    flags.DEFINE_string("opening", "", "Sentences for each story to go on from.", values)
    flags.DEFINE_string("ending", "", "A sentence for each story to end with.", values)
    flags.DEFINE_string("fill", "", "A story with ___ for each sentence to write.", values)
    flags.DEFINE_string("mood", None, "A direction of the model, such as sad, or its file.", values)
    flags.DEFINE_float("mood_amount", 1.0, "How far to go along --mood.", -100, 100, values)
    flags.DEFINE_list(
        "keywords", [], "A word for each sentence. The planner fills blanks and the rest.", values
    )
    flags.DEFINE_bool("plan", True, "--noplan makes a pretrained model write no keywords.", values)
    common.define_path(values, "out", "The JSON Lines file to write.")
    flags.DEFINE_bool("overwrite", False, "Replace --out if it exists.", values)
    flags.DEFINE_integer("seed", Request.seed, "The seed of z and of sampling.", flag_values=values)
    flags.DEFINE_integer("samples", Request.samples, "Stories for each title.", flag_values=values)
    flags.DEFINE_integer(
        "batch_size",
        Request.batch_size,
        "Stories written at once, over all devices. Default: the model's own.",
        flag_values=values,
    )
    flags.DEFINE_enum("precision", PRECISIONS[0], PRECISIONS, "Of the matrix products.", values)
    flags.DEFINE_string(
        "decoding", None, f"A named setting: {', '.join(DECODINGS)}. Other flags change it.", values
    )
    for name, default in dataclasses.asdict(Decoding()).items():
        parser = flags.FloatParser() if isinstance(default, float) else flags.IntegerParser()
        flags.DEFINE(parser, name, None, _DECODING_HELP[name], values)
    common.define_reading(values)
    common.define_hosts(values)


def run(values: flags.FlagValues) -> None:
    if (values.title is None) == (values.titles is None):
        raise UserError('give either --title="Lake fun" or --titles=FILE.')
    options = {name: x for name in _DECODING_HELP if (x := getattr(values, name)) is not None}
    request = Request(
        Decoding(),
        *(values.seed, values.samples, values.batch_size, values.opening, tuple(values.keywords)),
        *(values.ending, values.plan, values.fill),
    )

    if values.model is None and values.titles is None and values.samples <= _FEW_STORIES:
        startup.compile_quickly()

    import jax
    from tqdm import tqdm

    from storyvae.data.readers import Row, read_titles
    from storyvae.runtime import devices
    from storyvae.sampling.generator import Generator
    from storyvae.sampling.output import ResumableOutput
    from storyvae.sampling.prompts import rows_of
    from storyvae.storage import checkpoints
    from storyvae.storage.directions import Directions
    from storyvae.storage.model_folder import NAMED_MODELS, SHIPPED_MODEL, folder_of, read_model

    def rows() -> Iterable[Row]:  # Read anew for each pass, so memory does not grow with the file.
        return (
            rows_of([values.title])
            if values.titles is None
            else read_titles(values.titles, **common.reading(values))
        )

    output = None if values.out is None else ResumableOutput(values.out, values.overwrite)
    common.start_jax(values)
    model = read_model(folder := folder_of(SHIPPED_MODEL if values.model is None else values.model))
    mood = [] if values.mood is None else Directions(folder, model.params).read(values.mood)
    request = dataclasses.replace(
        request,
        decoding=model.description.decoding.changed(values.decoding, **options),
        mood=tuple(values.mood_amount * x for x in mood),
    )
    execution = Execution.for_platform(jax.default_backend(), values.precision)
    generator = Generator(model.description, model.params, execution)
    count, notice = generator.check(rows(), request)
    speaks, total = devices.is_first_host(), count * request.samples
    if notice and speaks:
        _LOG.warning(notice)

    if values.model is None and speaks:
        _mention_better_models()

    if output is None:
        for batch in generator.batches(rows(), count, request):
            for story in batch if speaks else ():
                text = f"Plan: {', '.join(story.plan)}\n{story}" if story.plan else story
                print(text if total == 1 else f"{story.title}\n{text}\n", flush=True)
        return

    job = hashlib.sha256(f"({request.fingerprint()}, {values.precision!r})".encode())
    job.update(str(weights := checkpoints.checksum(model.params)).encode())
    settings = "seed opening ending fill keywords plan mood mood_amount precision"
    written_by = {
        "storyvae": __version__,
        "model": folder.name if folder.name in NAMED_MODELS else model.description.spec.family,
        "weights": f"{weights:08x}",
        "decoding": dataclasses.asdict(request.decoding),
        **{name: values[name].value for name in settings.split()},
    }
    for row in rows():
        job.update(repr((row.id, row.title)).encode())
    devices.check_hosts_agree((job.hexdigest(), request), "titles, weights or settings")
    with contextlib.ExitStack() as stack:
        done = devices.on_first_host(lambda: output.open(job.hexdigest(), stack))
        bar = stack.enter_context(
            tqdm(initial=done, total=total, unit=" stories", leave=False, disable=None)
        )
        for batch in generator.batches(rows(), count, request, skip=done):
            if speaks:
                output.append(batch, written_by=written_by)
                bar.update(len(batch))
        devices.on_first_host(output.finish)
    if speaks:
        print(
            f"Wrote {total:,} stories to {values.out}"
            + (f", resuming after {done:,}." if done else ".")
        )


def _mention_better_models() -> None:
    """Once for each user. A file in the cache folder remembers it."""
    with contextlib.suppress(OSError):
        startup.cache_folder().mkdir(parents=True, exist_ok=True)
        (startup.cache_folder() / "mentioned-smol").touch(exist_ok=False)
        print(
            "note: this is the small embedded model. --model=smol-360m writes far better stories, "
            "after one download of 0.7 GB.",
            file=sys.stderr,
        )
