"""The training loop: resume, step, validate, save, and stop cleanly when asked."""

import contextlib
import dataclasses
import json
import logging
import math
import signal
import sys
import time
from collections.abc import Callable, Iterator
from typing import Any

import jax
import numpy as np
from etils import epath

from storyvae.data.corpus import Corpus
from storyvae.errors import UserError
from storyvae.models.registry import build
from storyvae.runtime import devices, startup
from storyvae.spec.execution import Execution
from storyvae.storage.checkpoints import Checkpoints
from storyvae.storage.model_folder import Description, SavedModel
from storyvae.storage.workdir import Run, claim
from storyvae.training.loader import DataLoader
from storyvae.training.logs import RunLog
from storyvae.training.start import with_weights_of
from storyvae.training.step import TrainState, TrainStep, initial_state, make_train_step
from storyvae.training.validation import Validator
from storyvae.types import UNK, Params, PyTree

_LOG = logging.getLogger(__name__)
COLLAPSED_KL = 0.5  # Nats a sentence.
_ADVICE = (
    "Lower train.learning_rate or use precision float32, in a new --workdir with --init_from this "
    "one if it has a checkpoint"
)
_SIGNALS = signal.SIGTERM, signal.SIGINT


class Trainer:
    """One run in one workdir. Each update depends on the specs, the data and the step alone."""

    def __init__(
        self,
        description: Description,
        run: Run,
        execution: Execution,
        corpus: Corpus,
        folder: epath.Path,
        source: SavedModel | None,
        resumes: bool,
    ) -> None:
        self.description, self._source, self._resumes = description, source, resumes
        self._run, self._execution, self._corpus = run, execution, corpus
        self._spec = spec = run.train
        self._folder, self._checkpoints = folder, Checkpoints(folder)
        self._model = build(description.spec, execution)
        train, valid = (corpus.for_model(name, description) for name in ("train", "valid"))
        self._train = DataLoader(*train, description, spec, execution.static_shapes)
        first = valid[0].first(spec.validation_stories or valid[0].size)
        held_out = DataLoader(first, valid[1], description, spec)
        self._validate = Validator(self._model, held_out, spec.free_bits)
        self._frozen = description.spec.frozen_params(execution.precision)
        self._unknown = np.mean(train[1][train[0].tokens[:1_000_000]] == UNK)
        self._log: RunLog | None = None
        self._signal, self._saved_at, self._is_compiled = 0, 0.0, False

    def run(self, samples: Callable[[Params], str] | None = None) -> int:
        """Trains to the end, or until a signal. Returns that signal's number, or 0.

        After each validation, `samples` writes stories with the weights, to be shown and logged.
        """
        with contextlib.ExitStack() as stack:
            self._claim(stack)
            train_step = make_train_step(self._model, self._spec, self._run.planned_steps)
            for number in _SIGNALS:
                stack.callback(signal.signal, number, signal.getsignal(number) or signal.SIG_DFL)
            if jax.process_count() > 1:  # Hosts stop together, after a step.
                _handle_signals(self._note_signal)
            elif "ipykernel" not in sys.modules:  # A notebook must outlive an interrupt.
                _handle_signals(signal.SIG_DFL)  # A handler in Python would wait for the compiler.
            stack.callback(self._checkpoints.close)  # The lock outlasts a save, whatever fails.
            state = self._resume()._replace(frozen=self._frozen, seed=np.int32(self._spec.seed))
            state = devices.replicate(state)
            self._frozen = {}  # The first step donates it.
            step = int(state.step)
            if devices.is_first_host():
                self._log = RunLog(self._folder, step, self._spec.steps)
                stack.callback(self._log.close)
                self._log.write_text(step, "config", self._config())

            self._saved_at = time.monotonic()
            while step < self._spec.steps and not self._is_out_of_patience(step):
                state, step, metrics, stopping = self._advance(train_step, state, step)
                scores = self._save(state, step, metrics, stopping)
                if stopping and step < self._spec.steps:
                    self._checkpoints.wait()
                    _say(f"Saved step {step} and stopped. Run the same command to go on.")
                    return self._signal or signal.SIGTERM
                if scores:
                    self._warn_of_collapse(step, scores["valid_kl"], metrics["kl_weight"])
                if scores and samples:
                    _say(stories := samples(state.all_params))
                    if self._log:
                        self._log.write_text(step, "samples", stories)
            self._checkpoints.wait()
            _say(
                f"Trained to step {step}. The best checkpoint is step "
                f"{self._checkpoints.best_first()[0]}."
            )
            return 0

    def _claim(self, stack: contextlib.ExitStack) -> None:
        devices.check_hosts_agree(self._resumes, "workdirs")
        devices.check_hosts_agree((self.description.spec, self._run), "data or configs")
        what = self.description, self._run, self._resumes
        devices.on_first_host(lambda: claim(self._folder, *what, stack))
        devices.check_hosts_agree((self._folder / "run.json").exists(), "workdirs")

    def _resume(self) -> TrainState:
        def fresh() -> TrainState:
            return initial_state(self.description.spec, self._spec)

        shapes = jax.eval_shape(fresh)
        step, trees = self._checkpoints.restore_first(
            self._checkpoints.latest_first(), shapes.trees(self._spec.optimizer)
        ) or (0, None)
        devices.check_hosts_agree(step, "checkpoints")
        devices.on_first_host(lambda: self._checkpoints.set_aside_after(step))
        size = sum(leaf.size for leaf in jax.tree.leaves(shapes.params))
        _say(
            f"{f'Resuming from step {step}' if trees else 'Starting'}: {size:,} weights, "
            f"{self._corpus.train.size:,} stories, {jax.device_count()} x {jax.default_backend()}, "
            f"{self._execution.precision}."
        )
        if trees:
            return shapes.with_trees(trees, self._spec.optimizer)
        state = fresh()
        if self._source:
            _say(
                f"Fine-tuning. The model does not know {self._unknown:.1%} of the training tokens."
            )
            state = state._replace(params=with_weights_of(self._source, state.params))
        return state

    def _advance(
        self, train_step: TrainStep, state: TrainState, step: int
    ) -> tuple[TrainState, int, dict[str, float], bool]:
        """Steps until a checkpoint is due or a host asks to stop. Logs every step but the last."""
        spec, width = self._spec, self._execution.steps_per_dispatch
        end = min(
            spec.steps, *((step // n + 1) * n for n in (spec.checkpoint_every, spec.validate_every))
        )
        clock, clock_step, stopping = time.perf_counter(), step, False

        def dispatches() -> Iterator[tuple[range, PyTree]]:
            nonlocal state, step, clock
            for i, first in enumerate(range(step, end, width)):
                if stopping:
                    return
                step = min(first + width, end)
                batch = self._train.training(first, step - first, width, stop=bool(self._signal))
                if not self._is_compiled:
                    _say("Compiling the train step, which can take a minute.")
                state, *results = train_step(state, batch)
                if not self._is_compiled:  # The call returns once the step has begun.
                    clock, self._is_compiled = time.perf_counter(), True
                if i == 0:
                    jax.block_until_ready(results)
                    _handle_signals(self._note_signal)  # There is work to save from here on.
                    startup.return_freed_memory()
                yield range(first + 1, step + 1), results

        for steps, results in devices.one_ahead(dispatches()):
            columns, stop = jax.device_get(results)
            speed = (steps[-1] - clock_step) / (time.perf_counter() - clock)
            for k, done in enumerate(steps):
                metrics = self._metrics(done, {name: x[k] for name, x in columns.items()}, speed)
                if self._is_logged(done) and done < step:
                    self._write(done, metrics)
                    clock, clock_step = time.perf_counter(), steps[-1]
            stopping |= bool(stop) or (bool(self._signal) and jax.process_count() == 1)
        return state, step, metrics, stopping

    def _save(
        self, state: TrainState, step: int, metrics: dict[str, float], stopping: bool
    ) -> dict[str, float]:
        """Logs, and validates and saves if it is time. Returns the scores, if any."""
        due = self._due(step, self._spec.validate_every)
        # After a bad step, validation tells a bad batch from weights that are beyond repair.
        suspect = not math.isfinite(metrics["loss"] + metrics["gradient_norm"])
        scores = self._validate(state.all_params) if due or suspect else {}
        if not math.isfinite(scores.get("valid_loss", 0)):
            raise UserError(
                f"step {step} has a non-finite validation loss, and was not saved. {_ADVICE}."
            )
        scores = scores if due else {}
        if due or self._is_logged(step):
            self._write(step, metrics | scores)
        if not (due or stopping or devices.on_first_host(self._is_time_to_save)):
            return scores
        if self._log:
            self._log.flush()
        devices.on_first_host(lambda: self._run.write(self._folder))  # Steps have used it.
        notes = {
            "stories_seen": step * self._spec.batch_size,
            "train": dataclasses.asdict(self._spec),
        }
        self._checkpoints.save(step, state.trees(self._spec.optimizer), notes | scores)
        self._saved_at = time.monotonic()
        return scores

    def _is_out_of_patience(self, step: int) -> bool:
        """Early stopping. It reads the checkpoints, so a resumed run decides the same."""
        patience, every = self._spec.patience, self._spec.validate_every
        if not (patience and step) or step % every:
            return False
        self._checkpoints.wait()
        best = devices.on_first_host(lambda: self._checkpoints.best_first()[0])
        return step - best >= patience * every

    def _is_time_to_save(self) -> bool:
        return time.monotonic() - self._saved_at >= self._spec.checkpoint_seconds

    def _config(self) -> str:
        spec, decoding = self.description.spec, self.description.decoding
        parts = {"model": spec, "train": self._spec, "execution": self._execution}
        return json.dumps(parts | {"decoding": decoding}, indent=2, default=dataclasses.asdict)

    def _metrics(self, step: int, values: dict[str, np.ndarray], speed: float) -> dict[str, float]:
        if values["bad_steps"] > self._spec.max_bad_steps:
            raise UserError(
                f"{values['bad_steps']} steps up to step {step} had a non-finite loss or "
                f"gradient, and were skipped. {_ADVICE}. Or raise train.max_bad_steps."
            )
        return {name: value.item() for name, value in values.items()} | {
            "epoch": step * self._spec.batch_size / self._corpus.train.size,
            "steps_per_second": speed,
            "stories_per_second": speed * self._spec.batch_size,
        }

    def _warn_of_collapse(self, step: int, kl: float, kl_weight: float) -> None:
        annealed = kl_weight == 1 or step == self._spec.steps
        if self.description.spec.traits.latent_size and annealed and kl < COLLAPSED_KL:
            _LOG.warning(
                "the latent has collapsed: KL is %.2f nats a sentence at step %d, so z barely "
                "changes the story. In a new workdir, raise train.bag_weight, train.free_bits or "
                "train.word_dropout.",
                kl,
                step,
            )

    def _due(self, step: int, every: int) -> bool:
        return step % every == 0 or step == self._spec.steps

    def _is_logged(self, step: int) -> bool:
        return step == 1 or self._due(step, self._spec.log_every)

    def _write(self, step: int, metrics: dict[str, float]) -> None:
        if self._log:
            self._log.write(step, metrics)

    def _note_signal(self, number: int, frame: object) -> None:
        self._signal = number


def _handle_signals(handler: Callable[[int, Any], None] | signal.Handlers) -> None:
    for number in _SIGNALS:
        signal.signal(number, handler)


def _say(line: str) -> None:
    if devices.is_first_host():
        print(line, flush=True)
