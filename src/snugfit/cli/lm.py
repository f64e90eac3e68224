"""The flags of `snugfit lm`."""

import json
import sys
from pathlib import Path
from typing import Annotated

import typer
from typer import Argument, Option

from snugfit.cli import flags, lm_flags, tuning
from snugfit.cli.flags import checked_by, finite, one_of, refuse_both
from snugfit.cli.lm_flags import (
    MODELS_DIR,
    Combine,
    Model,
    ModelName,
    ModelsDir,
    TopK,
    TopP,
    chosen_fields,
    model_choice,
)
from snugfit.cli.running import running
from snugfit.errors import InputError
from snugfit.recipes.lm.settings import EvalSettings, Prompt, Sampling, TextSettings, TrainSettings
from snugfit.sizes import parse_size
from snugfit.training.settings import LATEST, RunSettings

app = typer.Typer(help="Fine-tune a causal language model on text or conversations.", no_args_is_help=True)

_TWREMAT_LIMIT = "12G"
_TEXT = "A text file, a folder, a quoted glob or an .npz archive."


@app.command(cls=flags.OffloadCommand)
def train(
    *,
    dataset: Annotated[str, Option(metavar="PATH", help=lm_flags.DATA)],
    objective: lm_flags.Objective = None,
    beta: lm_flags.Beta = None,
    format: lm_flags.Format = None,
    field: lm_flags.Field = None,
    ignore_field: lm_flags.IgnoreField = None,
    chat_template: lm_flags.ChatTemplate = None,
    dry_run: Annotated[
        bool, Option("--dry-run", help="Show examples and counts, and stop. No weights are loaded.")
    ] = False,
    pack: Annotated[
        bool, Option("--pack", help="Count --batch_size in rows of --seq-len tokens, filled with examples.")
    ] = False,
    model: Model = None,
    model_name: ModelName = None,
    models_dir: ModelsDir = MODELS_DIR,
    out: flags.Out = None,
    run_name: flags.RunName = None,
    steps: Annotated[
        int | None, Option(min=1, metavar="N", help="The total, so the same command resumes.")
    ] = None,
    epochs: Annotated[
        int | None,
        Option(
            min=0,
            metavar="N",
            help="Passes over the data, in all; 0 means no end. With --steps, the first to end.  "
            "[default: 1 of records, 0 of text]",
        ),
    ] = None,
    budget: flags.Budget = None,
    offload: flags.Offload = None,
    fsdp: Annotated[
        bool, Option("--fsdp", help="Under torchrun, shard the model over the processes.")
    ] = False,
    twremat: Annotated[
        bool, Option("--twremat", help="Limit memory by --twremat-memlimit, not --budget.")
    ] = False,
    twremat_memlimit: Annotated[
        str | None,
        Option(
            metavar="SIZE",
            callback=checked_by(parse_size),
            help=f"On top of weights and optimizer state. Implies --twremat.  [default: {_TWREMAT_LIMIT}]",
        ),
    ] = None,
    memory_saving_gradients: Annotated[
        bool, Option("--memory-saving-gradients", help="Recompute to fit the budget, as every budget does.")
    ] = False,
    seq_len: flags.SeqLen = None,
    batch_size: Annotated[
        int | None, Option(min=1, metavar="N", help="Examples in a batch.  [default: 8 records, 1 of text]")
    ] = None,
    accumulate_gradients: Annotated[
        int | None, Option(min=1, metavar="N", help="Batches in a step.  [default: 1]")
    ] = None,
    learning_rate: Annotated[
        float | None,
        Option(
            min=0,
            callback=finite,
            metavar="RATE",
            help="The highest rate.  [default: 2e-5 on text; on records 5e-4 with LoRA, else by width]",
        ),
    ] = None,
    schedule: Annotated[
        str | None,
        Option(
            help="How the rate falls to 0 after the warm-up.  [default: linear on records, constant on text]",
            **one_of("constant", "linear", "cosine"),
        ),
    ] = None,
    warmup_steps: Annotated[
        int | None,
        Option(
            min=0,
            metavar="N",
            help="Steps in which the rate rises.  [default: 5% of a run on records, 0 on text]",
        ),
    ] = None,
    clip_norm: Annotated[
        float | None,
        Option(
            "--clip-norm",
            "--max-grad-norm",
            min=0,
            callback=finite,
            metavar="NORM",
            help="Clip the gradients to this norm; 0 means never.  [default: 1 on records, 0 on text]",
        ),
    ] = None,
    optimizer: Annotated[
        str | None,
        Option(
            help="adam keeps 8 bytes for each weight, adamw8bit 2.  [default: adam]",
            **one_of("adam", "sgd", "adamw", "adamw8bit"),
        ),
    ] = None,
    weight_decay: Annotated[
        float | None,
        Option(
            min=0,
            callback=finite,
            metavar="RATE",
            help="Of matrices, in adamw and adamw8bit.  [default: 0.01]",
        ),
    ] = None,
    only_train_transformer_layers: Annotated[
        bool, Option("--only-train-transformer-layers", help="Freeze the embeddings, final norm and head.")
    ] = False,
    lora_rank: tuning.LoraRank = None,
    lora_alpha: tuning.LoraAlpha = None,
    lora_targets: tuning.LoraTargets = None,
    lora_dropout: tuning.LoraDropout = None,
    weights: tuning.Weights = None,
    no_merge: Annotated[
        bool, Option("--no-merge", help="End by writing the adapters, and no merged model.")
    ] = False,
    precision: lm_flags.Precision = None,
    noise: Annotated[
        float,
        Option(min=0, max=1, callback=finite, metavar="P", help="The chance of randomising an input token."),
    ] = 0.0,
    combine: Combine = None,
    encoding: flags.Encoding = "utf-8",
    restore_from: flags.RestoreFrom = LATEST,
    save_every: flags.SaveEvery = 1000,
    sample_every: Annotated[
        int, Option(min=0, metavar="N", help="Steps between samples; 0 means none.")
    ] = 100,
    sample_length: Annotated[
        int | None, Option(min=1, metavar="N", help="Tokens in a sample.  [default: 1023, or what fits]")
    ] = None,
    sample_num: Annotated[int, Option(min=1, metavar="N", help="Samples each time.")] = 1,
    top_k: TopK = 40,
    top_p: TopP = 0.0,
    val_dataset: Annotated[
        str | None, Option(metavar="PATH", help="Held-out data, which is scored at the start and the end.")
    ] = None,
    val_split: lm_flags.ValSplit = None,
    val_every: Annotated[
        int, Option(min=0, metavar="N", help="Steps between validations; 0 means none.")
    ] = 0,
    val_batch_size: Annotated[
        int | None,
        Option(min=1, metavar="N", help="Examples in a validation batch.  [default: 8 records, 2 of text]"),
    ] = None,
    val_batch_count: Annotated[
        int | None, Option(min=1, metavar="N", help="Batches in a validation.  [default: 40]")
    ] = None,
    device: flags.Device = "auto",
    seed: flags.Seed = 0,
    log_every: flags.LogEvery = 1,
    log_level: flags.LogLevel = "info",
) -> None:
    """Fine-tune a model inside a memory budget. Ctrl-C saves, and the same command resumes."""
    with running(sys.stdout, log_level) as display:
        choice = model_choice(model, model_name, models_dir)
        twremat = twremat or twremat_memlimit is not None
        unlimited = budget is not None and budget.lower() == flags.NO_BUDGET
        refuse_both("--twremat", twremat, "--budget", budget)
        refuse_both("--memory_saving_gradients", memory_saving_gradients, "--budget none", unlimited)
        refuse_both("--fsdp", fsdp, "--optimizer adamw8bit", optimizer == "adamw8bit")
        refuse_both("--val-split", val_split, "--val_dataset", val_dataset)
        precision = precision or flags.launchers_precision("") or None
        limit = (twremat_memlimit or _TWREMAT_LIMIT) if twremat else (budget or "auto")
        run = RunSettings(
            out=flags.run_folder(out, run_name),
            steps=steps,
            epochs=epochs,
            fsdp=fsdp,
            budget=flags.limit_of(limit, offload),
            budget_excludes_state=twremat,
            **flags.offload_settings(offload),
            device=device,
            precision=precision or "fp32",  # the task settles one that is not given
            seed=seed,
            restore_from=restore_from,
            log_every=log_every,
            save_every=save_every,
            val_every=val_every,
            sample_every=sample_every,
        )
        settings = TrainSettings(
            dataset=dataset,
            val_dataset=val_dataset,
            text=_text_settings(combine, encoding, format, field, ignore_field),
            chat_template=chat_template,
            goal=tuning.given(objective=objective, beta=beta, val_split=val_split),
            batching=tuning.given(
                seq_len=seq_len,
                batch_size=batch_size,
                accumulate_gradients=accumulate_gradients,
                pack=pack,
                val_batch_size=val_batch_size,
                val_batch_count=val_batch_count,
            ),
            tuning=tuning.given(
                lora_rank=lora_rank,
                lora_alpha=lora_alpha,
                lora_targets=lora_targets,
                lora_dropout=lora_dropout,
                weights=weights,
                precision=precision,
                only_train_transformer_layers=only_train_transformer_layers,
            ),
            updates=tuning.given(
                optimizer=optimizer,
                learning_rate=learning_rate,
                weight_decay=weight_decay,
                schedule=schedule,
                warmup_steps=warmup_steps,
                clip_norm=clip_norm,
            ),
            noise=noise,
            sampling=Sampling(length=sample_length, temperature=1.0, top_k=top_k, top_p=top_p),
            sample_num=sample_num,
            merges=not no_merge,
        )
        from snugfit.recipes.lm import command

        status = (command.dry_run if dry_run else command.train)(choice, settings, run, display)
    raise typer.Exit(status)


@app.command()
def encode(
    dataset: Annotated[str, Argument(metavar="IN", help=_TEXT)],
    archive: Annotated[Path, Argument(metavar="OUT.npz", help="The archive to write.", dir_okay=False)],
    *,
    model: Model = None,
    model_name: ModelName = None,
    models_dir: ModelsDir = MODELS_DIR,
    combine: Combine = None,
    format: Annotated[str, Option(help="text encodes records as prose.", **one_of("auto", "text"))] = "auto",
    encoding: flags.Encoding = "utf-8",
    log_level: flags.LogLevel = "info",
) -> None:
    """Tokenize text into an archive that train loads quickly."""
    with running(sys.stdout, log_level) as display:
        choice = model_choice(model, model_name, models_dir)
        from snugfit.text.archives import is_archive

        if not is_archive(archive):
            raise InputError(f"the archive's name must end in .npz, and {archive} does not")
        from snugfit.recipes.lm.encode import encode

        settings = TextSettings(combine=combine, encoding=encoding, format=format)
        encode(choice, dataset, archive.expanduser(), settings, display)


@app.command()
def sample(
    source: Annotated[
        str | None,
        Argument(metavar="[RUN_OR_MODEL]", help=lm_flags.SOURCE),
    ] = None,
    *,
    model: Annotated[str | None, Option(metavar="NAME|DIR", help="The same as RUN_OR_MODEL.")] = None,
    run_name: Annotated[
        str | None, Option(metavar="NAME", help="Means the run folder checkpoint/NAME.")
    ] = None,
    model_name: ModelName = None,
    models_dir: ModelsDir = MODELS_DIR,
    prompt: Annotated[str, Option(metavar="TEXT", help="Text to continue.", show_default=False)] = "",
    chat: Annotated[bool, Option("--chat", help="Reply to the prompt, through the chat template.")] = False,
    system: Annotated[str | None, Option(metavar="TEXT", help="The system turn of --chat.")] = None,
    reasoning: Annotated[
        bool, Option("--reasoning", help="With --chat, have the template leave room for reasoning.")
    ] = False,
    weights: lm_flags.HeldWeights = None,
    nsamples: Annotated[int, Option(min=0, metavar="N", help="How many; 0 goes on until Ctrl-C.")] = 1,
    batch_size: Annotated[int, Option(min=1, metavar="N", help="Samples written at once.")] = 1,
    length: Annotated[
        int | None, Option(min=1, metavar="N", help="New tokens in a sample.  [default: 1023, or what fits]")
    ] = None,
    temperature: Annotated[
        float,
        Option(min=0, callback=finite, metavar="T", help="Lower is tamer; 0 takes the likeliest token."),
    ] = 1.0,
    top_k: TopK = 0,
    top_p: TopP = 0.0,
    seed: Annotated[
        int | None, Option(min=0, max=flags.LARGEST_SEED, metavar="N", help="Makes samples repeat.")
    ] = None,
    device: flags.Device = "auto",
    log_level: flags.LogLevel = "info",
) -> None:
    """Write text with a run's latest checkpoint, or with any model."""
    with running(sys.stderr, log_level) as display:
        refuse_both("RUN_OR_MODEL", source, "--model", model)
        model = model if source is None else source
        if run_name is not None:
            refuse_both("--run_name", True, "another model", model or model_name)
            model = str(flags.run_folder(None, run_name).absolute())
        choice = model_choice(model, model_name, models_dir)
        if chat and not prompt.strip():
            raise InputError("--chat needs a --prompt to reply to")
        if (system is not None or reasoning) and not chat:
            raise InputError(f"{'--reasoning' if reasoning else '--system'} has no effect without --chat")
        sampling = Sampling(length=length, temperature=temperature, top_k=top_k, top_p=top_p)
        from snugfit.recipes.lm.sample import sample

        sample(
            choice,
            sampling,
            display,
            prompt=Prompt(text=prompt, is_chat=chat, system=system, is_for_reasoning=reasoning),
            weights=weights,
            count=nsamples or None,
            batch_size=batch_size,
            seed=seed,
            device=device,
        )


@app.command("eval")
def evaluate(
    source: lm_flags.Source,
    *,
    dataset: Annotated[
        str | None, Option(metavar="PATH", help=f"{lm_flags.DATA}  [default: what the run held out]")
    ] = None,
    val_split: lm_flags.ValSplit = None,
    objective: lm_flags.Objective = None,
    beta: lm_flags.Beta = None,
    format: lm_flags.Format = None,
    field: lm_flags.Field = None,
    ignore_field: lm_flags.IgnoreField = None,
    chat_template: lm_flags.ChatTemplate = None,
    encoding: Annotated[
        str, Option(metavar="NAME", help="Of the files.  [default: the run's, or utf-8]", show_default=False)
    ] = "",
    seq_len: flags.SeqLen = None,
    weights: lm_flags.HeldWeights = None,
    precision: lm_flags.Precision = None,
    budget: flags.Budget = None,
    as_json: Annotated[bool, Option("--json", help="Print the figures as one JSON object.")] = False,
    device: flags.Device = "auto",
    log_level: flags.LogLevel = "info",
) -> None:
    """Score a run's latest checkpoint, or any model, on held-out data."""
    with running(sys.stderr, log_level) as display:
        settings = EvalSettings(
            dataset=dataset,
            text=_text_settings(None, encoding, format, field, ignore_field),
            chat_template=chat_template,
            goal=tuning.given(objective=objective, beta=beta, val_split=val_split),
            seq_len=seq_len,
            weights=weights,
            precision=precision,
            budget=flags.limit_of(budget or "auto", None),
            device=device,
        )
        from snugfit.recipes.lm.evaluation import evaluate

        figures = evaluate(model_choice(source, None, MODELS_DIR), settings, display)
        words = (
            f"{name} {value:,}" if isinstance(value, int) else f"{name} {value:.4f}"
            for name, value in figures.items()
        )
        display.write(json.dumps(figures) if as_json else "  ".join(words), sys.stdout)


@app.command()
def export(
    source: lm_flags.Source,
    folder: Annotated[Path, Argument(metavar="OUT", help="A new folder to write.")],
    *,
    adapter: Annotated[
        bool, Option("--adapter", help="Write only the LoRA adapter, in PEFT's format.")
    ] = False,
    dtype: Annotated[
        str | None,
        Option(
            help="The type of the merged model.  [default: the narrowest that keeps the update]",
            **one_of(*flags.PRECISIONS),
        ),
    ] = None,
    log_level: flags.LogLevel = "info",
) -> None:
    """Write a run's latest checkpoint as a merged model, or as an adapter."""
    with running(sys.stdout, log_level) as display:
        refuse_both("--adapter", adapter, "--dtype", dtype)
        from snugfit.recipes.lm.export_command import export_to

        export_to(folder.expanduser(), model_choice(source, None, MODELS_DIR), adapter, dtype, display)


def _text_settings(
    combine: int | None, encoding: str, format: str | None, field: list[str] | None, ignored: list[str] | None
) -> TextSettings:
    fields = chosen_fields(field or [])
    return TextSettings(
        combine=combine, encoding=encoding, format=format, fields=fields, ignored_fields=ignored or []
    )
