"""usage: storyvae generate (--title=TEXT | --premise=TEXT | --titles=FILE) [--out=FILE.jsonl]

Writes stories, in the order of the titles. With --out they go to a JSON Lines file, and a job that
was killed resumes when run again. Without it they are printed. A story depends on --seed and its
title's position, not on --batch_size. A decoding flag that is left out takes the model's own
setting, which its model.json holds.

--premise, --characters, --words and --outline ask for a long story, which is printed as it is
written. They and --ban may also be columns of --titles.
"""

import contextlib
import dataclasses
import json
import logging
import pathlib
import socket
import sys
from collections.abc import Iterable, Iterator
from typing import Any

from absl import flags

from storyvae.cli import common
from storyvae.errors import UserError
from storyvae.runtime import startup
from storyvae.spec.brief import FEWEST_WORDS, MOST_WORDS, Brief
from storyvae.spec.decoding import DECODINGS, Decoding, Request, mood_amount_of, options_of
from storyvae.storage import files
from storyvae.version import __version__

STRAY_ARGUMENT = '--title="Lake fun"'
_LOG = logging.getLogger(__name__)
_FEW_STORIES = 4
_UNVERSIONED_MAX_TOKENS = 31
_BRIEF_HELP = {
    "premise": "What a long story is about.",
    "characters": 'Who is in it, as in "Mara (a lighthouse keeper), Tom".',
    "words": f"About how long it is, from {FEWEST_WORDS} to {MOST_WORDS}. Default: 300.",
    "outline": "A sentence for each of its parts, with | between. Default: the model writes one.",
    "ban": "Words or phrases that no story may hold, with commas between.",
}
_DEFAULT_MODEL = pathlib.Path(__file__).parents[1] / "shipped" / "smol-360m" / "model.json"


def define_flags(values: flags.FlagValues) -> None:
    flags.DEFINE_string("title", None, "One title.", values)
    common.define_path(
        values, "titles", "Any file that `prepare` reads, or a text file with one title a line."
    )
    for name, help in _BRIEF_HELP.items():
        flags.DEFINE_string(name, None, help, values)
    common.define_path(values, "out", "The JSON Lines file to write, local or gs://.")
    flags.DEFINE_bool("overwrite", False, "Replace --out if it exists.", values)
    common.define_model(
        values,
        "Default: smol-360m, or smol-360m-long for a long story.",
        "Default: bfloat16 on an accelerator. On a CPU, int8 if pretrained and else float32.",
    )
    define: dict[Any, Any] = {
        int: flags.DEFINE_integer,
        float: flags.DEFINE_float,
        str: flags.DEFINE_string,
        bool: flags.DEFINE_bool,
    }
    for name, field in options_of(Request).items():
        kind = define.get(field.type, flags.DEFINE_list)
        kind(name, field.default, field.metadata["help"], flag_values=values)
    flags.DEFINE_string("mood", None, "A direction of the model, such as sad, or its file.", values)
    flags.DEFINE_float("mood_amount", None, "How far along --mood. Default: 1.", -100, 100, values)
    flags.DEFINE_string(
        "decoding", None, f"A named setting: {', '.join(DECODINGS)}. Other flags change it.", values
    )
    defaults = vars(Decoding(**json.loads(_DEFAULT_MODEL.read_bytes())["decoding"]))
    for name, field in options_of(Decoding).items():
        help = f"{field.metadata['help']} Default: the model's; smol-360m has {defaults[name]}."
        define[field.type](name, None, help, flag_values=values)
    help = "Drafts written at once, over all devices. Default: the model's."
    flags.DEFINE_integer("batch_size", None, help, flag_values=values)
    common.define_reading(values)
    common.define_hosts(values)


def run(values: flags.FlagValues) -> None:
    brief = Brief.of({name: values[name].value for name in _BRIEF_HELP})
    if (values.title is None) == (values.titles is None) and not (
        brief.premise and values.title is None
    ):
        raise UserError('give either --title="Lake fun", --premise=TEXT or --titles=FILE.')
    options = {name: x for name in options_of(Decoding) if (x := values[name].value) is not None}
    asked: dict[str, Any] = {name: values[name].value for name in options_of(Request)}
    asked["keywords"], amount = (
        tuple(values.keywords),
        mood_amount_of(values.mood, values.mood_amount),
    )
    request = Request(batch_size=values.batch_size, brief=brief, **asked)
    if values.model == "embedded" and values.titles is None and values.samples <= _FEW_STORIES:
        startup.compile_quickly()

    import jax
    from tqdm import tqdm

    from storyvae.data.readers import Row, read_titles
    from storyvae.inference.briefs import asks_for_a_long_story
    from storyvae.inference.generation import generation_for, rows_of
    from storyvae.inference.loaded import LoadedModel, read_chosen
    from storyvae.inference.output import (
        ResumableOutput,
        briefs_digest,
        titles_digest,
        unversioned_job,
    )
    from storyvae.runtime import devices
    from storyvae.storage import checkpoints
    from storyvae.storage.directions import Directions
    from storyvae.storage.model_folder import DEFAULT_MODEL, LONG_MODEL, NAMED_MODELS, folder_of

    def rows() -> Iterable[Row]:  # Read anew for each pass, so memory does not grow with the file.
        return (
            rows_of([values.title or ""])
            if values.titles is None
            else read_titles(values.titles, **common.reading(values))
        )

    output = None if values.out is None else ResumableOutput(values.out, values.overwrite)
    common.start_jax(values)
    if (name := values.model) is None:
        is_long = brief.is_for_a_long_story or any(map(asks_for_a_long_story, rows()))
        name = LONG_MODEL if is_long else DEFAULT_MODEL
    folder = folder_of(name)
    description, params, _ = saved = read_chosen(folder, values.base)
    mood = [] if values.mood is None else Directions(folder, params).read(values.mood)
    named = {} if values.decoding is None else {"decoding": values.decoding}
    decoding = description.decoding_with(**named, **options)
    request = dataclasses.replace(request, decoding=decoding, mood=tuple(amount * x for x in mood))
    generation = generation_for(model := LoadedModel.of(saved, values.precision), request)
    count, notice = generation.check(rows())
    speaks, total = devices.is_first_host(), count * request.samples
    if notice and speaks:
        _LOG.warning(notice)

    if output is None:
        streams: Iterator[Iterator[Any]]
        streams = (iter([x]) for batch in generation.batches(rows(), count) for x in batch)
        is_watched = total == 1 or (sys.stdout.isatty() and jax.process_count() == 1)
        if is_watched and description.spec.traits.outlined:
            streams = generation.streams(rows())
        for text in (x for stream in streams for x in _printed(stream, titled=total > 1)):
            print(text * speaks, end="", flush=True)
        return

    written_by = {
        "storyvae": __version__,
        "model": folder.name if folder.name in NAMED_MODELS else description.spec.family,
        "weights": f"{(weights := checkpoints.checksum(params)):08x}",
        "base": description.spec.base_identity(),
        "precision": "int8" if model.writing.int8 else model.writing.precision,
        "decoding": dataclasses.asdict(decoding),
        **asked | {"mood": values.mood and pathlib.Path(values.mood).name, "mood_amount": amount},
        "brief": dataclasses.asdict(brief),
    }
    job = {name: written_by[name] for name in ("weights", "base", "precision", "decoding", *asked)}
    job |= {"mood": request.mood, "titles": titles_digest(rows())}
    job["briefs"] = briefs_digest(rows(), request, not description.spec.traits.outlined)

    def is_unversioned(stored: str) -> bool:
        """Such a job was started under other defaults for the precision and `max_tokens`."""
        limits = {decoding.max_tokens, options.get("max_tokens", _UNVERSIONED_MAX_TOKENS)}
        each = (
            dataclasses.replace(request, decoding=decoding.changed(max_tokens=x)) for x in limits
        )
        precision = values.precision or "float32"
        return any(stored == unversioned_job(x, precision, weights, rows()) for x in each)

    devices.check_hosts_agree((job, request), "titles, weights or settings")
    with contextlib.ExitStack() as stack:
        done = devices.on_first_host(lambda: output.open(job, is_unversioned, stack))
        bar = stack.enter_context(
            tqdm(initial=done, total=total, unit=" stories", leave=False, disable=None)
        )
        for batch in generation.batches(rows(), count, skip=done):
            if speaks:
                output.append(batch, written_by=written_by)
                bar.update(len(batch))
        devices.on_first_host(output.finish)
    if speaks:
        has_host = (values.distributed or values.coordinator) and files.is_local(values.out)
        host = f" on {socket.gethostname()}" if has_host else ""
        resumed = f", resuming after {done:,}" if done else ""
        print(f"Wrote {total:,} stories to {values.out}{host}{resumed}.")


def _printed(growing: Iterator[Any], titled: bool) -> Iterator[str]:
    from storyvae.api.stream import StoryStream

    story = (stream := StoryStream(growing)).story
    yield f"{story.title}\n" * titled
    yield f"Plan: {', '.join(story.plan)}\n" * bool(story.plan)
    yield f"Outline: {' | '.join(story.outline)}\n\n" * bool(story.outline)
    yield from stream
    yield "\n\n" if titled else "\n"
