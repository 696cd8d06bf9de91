"""usage: storyvae evaluate [--stories=FILE] [--model=DIR] --references=FILE [--json]

Scores one system. --stories gives BLEU, distinct, repetition and keyword use, and with --data the
copying from the training set. --model gives perplexity, the use of the latent and title ranking,
and with --cloze the Story Cloze accuracy. docs/evaluating.md defines each score.
"""

import contextlib
import json
import operator
import os
from collections.abc import Callable
from typing import TYPE_CHECKING, Any

from absl import flags

import storyvae
from storyvae.cli import common, scoring
from storyvae.errors import UserError
from storyvae.spec.checks import MAX_DRAWS, MAX_SEED
from storyvae.storage import files

if TYPE_CHECKING:
    from storyvae.evaluation.results import Result
    from storyvae.evaluation.systems import References


def define_flags(values: flags.FlagValues) -> None:
    common.define_path(
        values,
        "stories",
        "Any file that `prepare` reads. Without ids or titles, it goes by order.",
    )
    scoring.define_references(values)
    common.define_path(values, "data", "The prepared data that the system was trained on.")
    common.define_model(values, "It scores the references.", "Default: float32.")
    common.define_path(values, "cloze", "With --model: a Story Cloze Test file with its answers.")
    flags.DEFINE_integer(
        "limit", 1000, "References that --model and --stand_ins score. 0: all.", 0, None, values
    )
    flags.DEFINE_integer("draws", 20, "Of z, for the importance weights.", 1, MAX_DRAWS, values)
    flags.DEFINE_integer("seed", 0, "The seed of z and of the rival titles.", 0, MAX_SEED, values)
    scoring.define_stand_ins(values)
    flags.DEFINE_bool("json", False, "Print one JSON object.", values)
    common.define_path(values, "out", "A .json file to keep the scores in, for `compare`.")
    flags.DEFINE_bool("overwrite", False, "Replace --out if it exists.", values)
    common.define_hosts(values)


def run(values: flags.FlagValues) -> None:
    if not (values.stories or values.model):
        raise UserError("--stories is missing. Name a file of stories to score, or a --model.")
    for flag, needed in (("cloze", "model"), ("data", "stories"), ("stand_ins", "stories")):
        if values[flag].value and not values[needed].value:
            raise UserError(f"--{flag} does nothing without --{needed}; add that, or leave it out.")
    common.require(values, "references")
    if (values.distributed or values.coordinator) and not values.model:
        raise UserError("only a --model is scored on several hosts; add one, or use one host.")
    on_first_host: Callable[..., Any] = operator.call
    speaks = True
    if values.model:
        from storyvae.runtime import devices

        common.start_jax(values)
        on_first_host, speaks = devices.on_first_host, devices.is_first_host()
    with contextlib.ExitStack() as stack:
        drafts: list[Any] = []
        on_first_host(lambda: drafts.append(stack.enter_context(common.draft_of(values, "out"))))
        result = _scored(values, speaks)
        if any(drafts):
            result.write(str(drafts[0]))
        on_first_host(stack.close)  # So no host ends before the file is there.
    if not speaks:
        return
    print(
        json.dumps(result.scores | {"signature": result.signed}) if values.json else _listed(result)
    )


def _scored(values: flags.FlagValues, is_first_host: bool) -> "Result":
    from storyvae.evaluation.results import Result
    from storyvae.evaluation.systems import References, read_system
    from storyvae.evaluation.text import score_text
    from storyvae.evaluation.training_set import TrainingSet

    references = References(values.references, **common.reading(values))
    result = Result(os.path.basename(values.stories or values.model))
    result.signature["storyvae"] = storyvae.__version__
    if values.stories and is_first_host:  # Only the model's scores need every host.
        with files.local_copy(values.stories) as path:
            system = read_system(result.name, path, references)
        result = score_text(system, TrainingSet(values.data) if values.data else None)
        if stand_ins := scoring.stand_ins(values):
            stand_ins.add_to(result, system, values.limit)
    if values.model:
        _add_model_scores(result, references, values)
    return result


def _add_model_scores(result: "Result", references: "References", values: flags.FlagValues) -> None:
    from storyvae.evaluation.likelihood import Evaluator, read_cloze
    from storyvae.evaluation.systems import fingerprint
    from storyvae.inference.loaded import LoadedModel
    from storyvae.runtime import devices
    from storyvae.storage.checkpoints import checksum
    from storyvae.storage.model_folder import read_model

    pairs = read_cloze(values.cloze, values.encoding) if values.cloze else []
    saved, precision = read_model(values.model, values.base), values.precision or "float32"
    evaluator = Evaluator(LoadedModel.of(saved, precision), values.seed)
    rows = list(references.rows.values())[: values.limit or None]
    asked = values.seed, values.draws, precision, fingerprint(rows), len(pairs)
    if values.distributed or values.coordinator:
        devices.check_hosts_agree((checksum(saved.params), asked), "references, weights or flags")
    draws = evaluator.add_to(result, rows, values.draws)
    result.training = saved.training
    result.signature |= {
        "scored": f"{len(rows)},{fingerprint(rows)}",
        "words": str(len(saved.description.tokenizer.tokens)),
        "z": f"{draws}-draws,seed-{values.seed}",
    }
    if precision != "float32":
        result.signature["precision"] = precision
    if saved.description.spec.traits.has_plan:
        result.signature["keywords"] = "oracle"
    if pairs:
        result.add({"cloze": evaluator.cloze(pairs)})
        result.signature["cloze"] = str(len(pairs))


def _listed(result: "Result") -> str:
    """One line a score. Those that differ only in their number share a line."""
    lines: dict[str, str] = {}
    for key, value in result.scores.items():
        if isinstance(value, list):
            continue
        name, _, number = key.rpartition("_")
        if not number.isdigit():
            name, number = key, ""
        elif name.endswith("repetition"):
            name = "  by sentence" + " " * name.startswith("intra")
        figure = f"{value:,}" if isinstance(value, int) else f"{value:.2f}"
        margin = "" if (half := result.margin(key)) is None else f" ±{half:.2f}"
        lines[name] = lines.get(name, "") + f"{number and number + ':':>3}{figure:>7}{margin:<8}"
    notes = ["Stand-ins are model-made, not human ratings."] * ("stand_ins" in result.signature)
    table = (f"{name:<26}{line}".rstrip() for name, line in lines.items())
    return "\n".join([*table, *notes, result.signed])
