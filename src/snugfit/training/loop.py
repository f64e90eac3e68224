"""The training loop that every recipe shares: what happens at which step, and what is kept."""

import time
from collections.abc import Callable
from contextlib import closing, suppress
from dataclasses import asdict
from functools import partial
from typing import Any

import torch

from snugfit.atomic import replacing
from snugfit.errors import CommandError
from snugfit.sizes import format_size
from snugfit.training import devices
from snugfit.training.checkpoints import Progress, save_checkpoint
from snugfit.training.display import Display, log, numbered_sample
from snugfit.training.interrupts import Interrupts, StopRequested
from snugfit.training.limits import choose_limit
from snugfit.training.metrics import Metrics
from snugfit.training.preflight import require_fit
from snugfit.training.reporter import Reporter
from snugfit.training.run_folder import RunFolder, Start
from snugfit.training.settings import RunSettings
from snugfit.training.task import Task
from snugfit.training.trainer import Diverged, Tick, Trainer

# Changing these is an ordinary part of resuming, and changes no step.
_BOOKKEEPING = {"out", "steps", "restore_from", "log_every", "save_every", "val_every", "sample_every"}


def train(
    command: str,
    make_task: Callable[[dict[str, Any]], Task],
    settings: RunSettings,
    display: Display,
) -> int:
    """Run a recipe, and give the exit status.

    `make_task` is given the configuration of the checkpoint that the run starts from, or an empty one.
    """
    device = devices.choose_device(settings.device)
    folder = RunFolder(settings.out)
    folder.require_usable_by(command)
    stored = folder.find_start(settings.restore_from).checkpoint
    torch.manual_seed(settings.seed)
    task = make_task(stored.config if stored else {})
    config = {"command": command, **asdict(settings), "out": str(settings.out), **task.settings}
    # Locking creates the folder, so it waits until the input has proved sound.
    with folder.locked():
        run = _Run(task, settings, config, folder, device, display)
        with closing(run.metrics), run.interrupts:
            return run.to_the_end()


class _Run:
    def __init__(
        self,
        task: Task,
        settings: RunSettings,
        config: dict[str, Any],
        folder: RunFolder,
        device: torch.device,
        display: Display,
    ) -> None:
        self._task, self._settings, self._config, self._folder = task, settings, config, folder
        accelerator = devices.make_accelerator(device)
        task.model = accelerator.prepare(task.model)
        self._optimizer = accelerator.prepare(task.make_optimizer())
        # Found again under the lock: another process may have saved while the model loaded.
        start = folder.find_start(settings.restore_from)
        self._progress = self._restore(start, display)
        self._saved_step = self._progress.step
        limit = choose_limit(settings, task.model, self._optimizer, device, self._progress.limit)
        self._progress.limit = limit
        self._trainer = Trainer(task, self._optimizer, accelerator, settings.seed, limit)
        if limit is not None and not self._is_finished():
            display.show("checking that the budget can be met")
            step = partial(self._trainer.rehearse, self._progress.step + 1)
            require_fit(step, task, self._optimizer, limit, settings.budget_excludes_state)
        if start.checkpoint is None or not start.resumes:
            folder.set_earlier_run_aside()
        self._reporter = Reporter(display, self._progress, settings.steps, device)
        self._unlogged: dict[str, float] = {}
        self.interrupts = Interrupts(self._reporter.acknowledge_stop)
        folder.write_config({**config, "limit_bytes": limit})
        self.metrics = Metrics(folder, self._progress.step)
        trained = sum(p.numel() for p in task.model.parameters() if p.requires_grad)
        within = "with no budget" if limit is None else f"within {format_size(limit)}"
        until = "until Ctrl-C" if settings.steps is None else f"to step {settings.steps}"
        log.info("Training %s parameters on %s %s, %s", f"{trained:,}", device, within, until)

    def _restore(self, start: Start, display: Display) -> Progress:
        checkpoint = start.checkpoint
        if checkpoint is not None:
            display.announce(
                f"{'Resuming' if start.resumes else 'Taking the weights'} from {checkpoint.path}"
            )
            checkpoint.restore_weights(self._task.model)
        if checkpoint is None or not start.resumes:
            return Progress()
        checkpoint.restore_optimizer(self._task.model, self._optimizer)
        for name, value in self._config.items():
            if name not in _BOOKKEEPING and (earlier := checkpoint.config.get(name, value)) != value:
                log.warning(
                    "%s was %s in the checkpoint that is resumed, and is now %s", name, earlier, value
                )
        return checkpoint.progress

    def to_the_end(self) -> int:
        progress, total = self._progress, self._settings.steps
        if self._is_finished():
            log.info("The run is already at step %d: raise --steps to go on", progress.step)
        try:
            self._take_steps()
        except Diverged as error:
            kept = (
                f"The checkpoint of step {self._saved_step} is untouched"
                if self._saved_step
                else "Nothing was saved"
            )
            raise CommandError(f"{error}. {kept}. A lower learning rate usually cures this.") from error
        if progress.step:
            self._reporter.show("writing the model")
            with replacing(self._folder.model) as unfinished:
                self._task.export(unfinished)
            log.info("The model of step %d is in %s", progress.step, self._folder.model)
        if self.interrupts.received is None or total is None or self._is_finished():
            return 0
        log.warning("stopped at step %d of %d: the same command goes on from there", progress.step, total)
        return 128 + self.interrupts.received

    def _is_finished(self) -> bool:
        return self._settings.steps is not None and self._progress.step >= self._settings.steps

    def _is_due(self, every: int) -> bool:
        return every > 0 and self._progress.step % every == 0

    def _take_steps(self) -> None:
        try:
            if self._progress.step == 0 and self._task.validation_batches:
                self._unlogged["initial_val_loss"] = self._validate()
            while not self._is_finished():
                self._take_step()
        except StopRequested:
            pass
        except Diverged:
            raise
        except Exception:
            # A step that failed half-way may have changed some weights and not others.
            if not self._trainer.is_mid_update:
                with suppress(CommandError):
                    self._save()
            raise
        self._save()

    def _take_step(self) -> None:
        settings, progress = self._settings, self._progress
        started = time.perf_counter()
        step = progress.step + 1
        loss, targets = self._trainer.update(step, self._ticker(self._reporter.name_step(step)))
        seconds = time.perf_counter() - started
        progress.add_step(loss)
        self._reporter.add_step(loss, targets, seconds, self._trainer.last_report())
        validates = bool(self._task.validation_batches) and (
            self._is_due(settings.val_every) or self._is_finished()
        )
        is_logged = (
            validates or bool(self._unlogged) or self._is_due(settings.log_every) or self._is_finished()
        )
        if is_logged:
            self._reporter.log_step(progress.seconds + seconds)
        try:
            if validates:
                self._unlogged["val_loss"] = self._validate()
            if self._is_due(settings.sample_every):
                self._sample()
        finally:  # the step itself is done, and is kept even if what follows it is cut short
            progress.seconds += time.perf_counter() - started
            if is_logged:
                self._record(loss)
        if self._is_due(settings.save_every):
            self._save()

    def _ticker(self, activity: str) -> Tick:
        def tick(done: int, total: int) -> None:
            self.interrupts.raise_if_received()
            self._reporter.show(activity if total == 1 else f"{activity}, batch {done + 1}/{total}")

        return tick

    def _validate(self) -> float:
        loss = self._trainer.validate(self._progress.step, self._ticker("validating"))
        log.info("validation loss %.3f at step %d", loss, self._progress.step)
        return loss

    def _sample(self) -> None:
        step = self._progress.step
        self._reporter.show("sampling")
        samples = self._trainer.sample(step, self.interrupts.raise_if_received)
        text = "\n".join(numbered_sample(number, sample) for number, sample in enumerate(samples, 1))
        self._folder.write_samples(step, text)
        log.info("%s", text)

    def _record(self, loss: float) -> None:
        progress = self._progress
        figures = {"loss": loss, "average_loss": progress.average_loss, "seconds": round(progress.seconds, 3)}
        if progress.limit is not None:
            figures["peak_bytes"] = self._trainer.take_peak()
        self.metrics.record(progress.step, figures | self._unlogged)
        self._unlogged = {}

    def _save(self) -> None:
        step = self._progress.step
        if step == self._saved_step:
            return
        self._reporter.show("saving")
        self._trainer.require_finite_weights(step)
        self.metrics.sync()
        path = self._folder.checkpoint_path(step)
        save_checkpoint(path, self._task.model, self._optimizer, self._progress, self._config)
        self._saved_step = step
        self._folder.remove_old_checkpoints()
        log.info("Saved %s", path)
