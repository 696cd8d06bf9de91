"""usage: storyvae generate [--model=DIR] (--title=TEXT | --titles=FILE) [--out=FILE.jsonl]

Writes stories, in the order of the titles. With --out they go to a JSON Lines file, and a job that
was killed resumes when run again. Without it they are printed. A story depends on --seed and its
title's position, not on --batch_size. A decoding flag that is left out takes the model's own
setting, which its model.json holds.
"""

import contextlib
import dataclasses
import json
import logging
import pathlib
import socket
from collections.abc import Iterable
from typing import Any

from absl import flags

from storyvae.cli import common
from storyvae.errors import UserError
from storyvae.runtime import startup
from storyvae.spec.decoding import DECODINGS, Decoding, Request, mood_amount_of, options_of
from storyvae.storage import files
from storyvae.version import __version__

STRAY_ARGUMENT = '--title="Lake fun"'
_LOG = logging.getLogger(__name__)
_FEW_STORIES = 4
_UNVERSIONED_MAX_TOKENS = 31
_DEFAULT_MODEL = pathlib.Path(__file__).parents[1] / "shipped" / "smol-360m" / "model.json"


def define_flags(values: flags.FlagValues) -> None:
    flags.DEFINE_string("title", None, "One title.", values)
    common.define_path(
        values, "titles", "Any file that `prepare` reads, or a text file with one title a line."
    )
    common.define_path(values, "out", "The JSON Lines file to write, local or gs://.")
    flags.DEFINE_bool("overwrite", False, "Replace --out if it exists.", values)
    common.define_model(
        values,
        "Default: smol-360m.",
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
    defaults = json.loads(_DEFAULT_MODEL.read_bytes())["decoding"]
    for name, field in options_of(Decoding).items():
        help = f"{field.metadata['help']} Default: the model's; smol-360m has {defaults[name]}."
        define[field.type](name, None, help, flag_values=values)
    help = "Drafts written at once, over all devices. Default: the model's."
    flags.DEFINE_integer("batch_size", None, help, flag_values=values)
    common.define_reading(values)
    common.define_hosts(values)


def run(values: flags.FlagValues) -> None:
    if (values.title is None) == (values.titles is None):
        raise UserError('give either --title="Lake fun" or --titles=FILE.')
    options = {name: x for name in options_of(Decoding) if (x := values[name].value) is not None}
    asked: dict[str, Any] = {name: values[name].value for name in options_of(Request)}
    asked["keywords"], amount = (
        tuple(values.keywords),
        mood_amount_of(values.mood, values.mood_amount),
    )
    request = Request(batch_size=values.batch_size, **asked)
    if values.model == "embedded" and values.titles is None and values.samples <= _FEW_STORIES:
        startup.compile_quickly()

    from tqdm import tqdm

    from storyvae.data.readers import Row, read_titles
    from storyvae.inference.generation import Generation, rows_of
    from storyvae.inference.loaded import LoadedModel, read_chosen
    from storyvae.inference.output import ResumableOutput, titles_digest, unversioned_job
    from storyvae.runtime import devices
    from storyvae.storage import checkpoints
    from storyvae.storage.directions import Directions
    from storyvae.storage.model_folder import DEFAULT_MODEL, NAMED_MODELS, folder_of

    def rows() -> Iterable[Row]:  # Read anew for each pass, so memory does not grow with the file.
        return (
            rows_of([values.title])
            if values.titles is None
            else read_titles(values.titles, **common.reading(values))
        )

    output = None if values.out is None else ResumableOutput(values.out, values.overwrite)
    common.start_jax(values)
    folder = folder_of(DEFAULT_MODEL if values.model is None else values.model)
    description, params, _ = saved = read_chosen(folder, values.base)
    mood = [] if values.mood is None else Directions(folder, params).read(values.mood)
    decoding = description.decoding.changed(values.decoding, **options)
    request = dataclasses.replace(request, decoding=decoding, mood=tuple(amount * x for x in mood))
    generation = Generation(model := LoadedModel.of(saved, values.precision), request)
    count, notice = generation.check(rows())
    speaks, total = devices.is_first_host(), count * request.samples
    if notice and speaks:
        _LOG.warning(notice)

    if output is None:
        for batch in generation.batches(rows(), count):
            for story in batch if speaks else ():
                text = f"Plan: {', '.join(story.plan)}\n{story}" if story.plan else story
                print(text if total == 1 else f"{story.title}\n{text}\n", flush=True)
        return

    written_by = {
        "storyvae": __version__,
        "model": folder.name if folder.name in NAMED_MODELS else description.spec.family,
        "weights": f"{(weights := checkpoints.checksum(params)):08x}",
        "base": description.spec.base_identity(),
        "precision": "int8" if model.writing.int8 else model.writing.precision,
        "decoding": dataclasses.asdict(decoding),
        **asked | {"mood": values.mood and pathlib.Path(values.mood).name, "mood_amount": amount},
    }
    job = {name: written_by[name] for name in ("weights", "base", "precision", "decoding", *asked)}
    job |= {"mood": request.mood, "titles": titles_digest(rows())}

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
