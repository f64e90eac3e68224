"""The flags of `snugfit lm`."""

import sys
from pathlib import Path
from typing import Annotated

import typer
from typer import Argument, Option

from snugfit.cli import flags, tuning
from snugfit.cli.flags import checked_by, finite, one_of, refuse_both
from snugfit.cli.running import running
from snugfit.errors import InputError
from snugfit.recipes.lm.settings import (
    COMBINE,
    FORMATS,
    WEIGHTS,
    Batching,
    ModelChoice,
    Prompt,
    Sampling,
    TextSettings,
    TrainSettings,
    Updates,
)
from snugfit.sizes import parse_size
from snugfit.text.conversations import FIELDS, is_one_form
from snugfit.training.settings import LATEST, RunSettings

app = typer.Typer(help="Fine-tune a causal language model on text or conversations.", no_args_is_help=True)

_TWREMAT_LIMIT = "12G"
_MODELS_DIR = Path("models")
_WEIGHT_DECAY = 0.01
_TEXT = "A text file, a folder, a quoted glob or an .npz archive."
_DATA = "A text, JSON, JSONL, CSV or Parquet file, a folder, a quoted glob or an .npz archive."

Model = Annotated[str | None, Option(metavar="NAME|DIR", help="A hub name or a transformers folder.")]
ModelName = Annotated[
    str | None,
    Option(
        metavar="NAME",
        help="A GPT-2 size (117M, 345M, 774M, 1558M), or a folder in --models-dir.  [default: 117M]",
    ),
]
ModelsDir = Annotated[Path, Option(metavar="DIR", help="Where --model-name looks first.")]
Combine = Annotated[
    int | None,
    Option(
        min=0,
        metavar="N",
        help=f"Join text files until they have this many characters.  [default: {COMBINE}]",
    ),
]
TopK = Annotated[int, Option(min=0, metavar="K", help="Sample among the K likeliest tokens; 0 means all.")]
TopP = Annotated[
    float,
    Option(
        min=0,
        max=1,
        callback=finite,
        metavar="P",
        help="If positive, sample by probability mass, not --top-k.",
    ),
]


@app.command(cls=flags.OffloadCommand)
def train(
    *,
    dataset: Annotated[str, Option(metavar="PATH", help=_DATA)],
    format: Annotated[
        str | None,
        Option(
            help="How to read the files; text learns any as prose.  [default: auto, by name]",
            **one_of(*FORMATS),
        ),
    ] = None,
    field: Annotated[
        list[str] | None,
        Option(
            metavar="FIELD=NAME", help="The records' own name for a field, as in prompt=question. Repeatable."
        ),
    ] = None,
    ignore_field: Annotated[
        list[str] | None,
        Option(metavar="NAME", help="Leave this field out of every record and turn. Repeatable."),
    ] = None,
    chat_template: Annotated[
        str | None,
        Option(
            metavar="FILE|MODEL",
            help="A Jinja template, or a model to borrow it from. It is saved with the result.  "
            "[default: the model's]",
        ),
    ] = None,
    dry_run: Annotated[
        bool, Option("--dry-run", help="Show examples and counts, and stop. No weights are loaded.")
    ] = False,
    pack: Annotated[
        bool, Option("--pack", help="Fill each row with examples, which do not see each other.")
    ] = False,
    model: Model = None,
    model_name: ModelName = None,
    models_dir: ModelsDir = _MODELS_DIR,
    out: flags.Out = None,
    run_name: flags.RunName = None,
    steps: flags.Steps = None,
    epochs: Annotated[
        int | None,
        Option(min=1, metavar="N", help="Passes over the data, in all. With --steps, the first to end."),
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
    batch_size: flags.BatchSize = 1,
    accumulate_gradients: Annotated[int, Option(min=1, metavar="N", help="Batches in a step.")] = 1,
    learning_rate: Annotated[
        float, Option(min=0, callback=finite, metavar="RATE", help="Try 2e-4 with LoRA, 6e-4 with sgd.")
    ] = 2e-5,
    schedule: Annotated[
        str,
        Option(help="How the rate falls to 0 after the warm-up.", **one_of("constant", "linear", "cosine")),
    ] = "constant",
    warmup_steps: Annotated[int, Option(min=0, metavar="N", help="Steps in which the rate rises.")] = 0,
    clip_norm: Annotated[
        float,
        Option(
            "--clip-norm",
            "--max-grad-norm",
            min=0,
            callback=finite,
            metavar="NORM",
            help="Clip all gradients together to this norm; 0 means never.",
        ),
    ] = 0.0,
    optimizer: Annotated[
        str,
        Option(
            help="adam keeps 8 bytes for each weight, adamw8bit 2.",
            **one_of("adam", "sgd", "adamw", "adamw8bit"),
        ),
    ] = "adam",
    weight_decay: Annotated[
        float | None,
        Option(
            min=0,
            callback=finite,
            metavar="RATE",
            help=f"Of matrices, in adamw and adamw8bit.  [default: {_WEIGHT_DECAY}]",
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
    precision: flags.Precision = None,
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
        str | None,
        Option(metavar="PATH", help="Held-out data, scored at the start and end too.  [default: --dataset]"),
    ] = None,
    val_every: Annotated[
        int, Option(min=0, metavar="N", help="Steps between validations; 0 means none.")
    ] = 0,
    val_batch_size: Annotated[int, Option(min=1, metavar="N", help="Examples in a validation batch.")] = 2,
    val_batch_count: Annotated[int, Option(min=1, metavar="N", help="Batches in a validation.")] = 40,
    device: flags.Device = "auto",
    seed: flags.Seed = 0,
    log_every: flags.LogEvery = 1,
    log_level: flags.LogLevel = "info",
) -> None:
    """Fine-tune a model inside a memory budget. Ctrl-C saves, and the same command resumes."""
    with running(sys.stdout, log_level) as display:
        choice = _model_choice(model, model_name, models_dir)
        twremat = twremat or twremat_memlimit is not None
        unlimited = budget is not None and budget.lower() == flags.NO_BUDGET
        refuse_both("--twremat", twremat, "--budget", budget)
        refuse_both("--memory_saving_gradients", memory_saving_gradients, "--budget none", unlimited)
        refuse_both("--fsdp", fsdp, "--optimizer adamw8bit", optimizer == "adamw8bit")
        if schedule != "constant" and not (steps or epochs):
            raise InputError(f"--schedule {schedule} needs the run's length: give --steps or --epochs")
        if weight_decay is None:
            weight_decay = _WEIGHT_DECAY * optimizer.startswith("adamw")
        elif weight_decay and not optimizer.startswith("adamw"):
            raise InputError(f"--weight-decay needs --optimizer adamw or adamw8bit, and not {optimizer}")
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
            precision=precision or flags.launchers_precision(),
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
            text=TextSettings(
                combine=combine,
                encoding=encoding,
                format=format,
                fields=_chosen_fields(field or []),
                ignored_fields=ignore_field or [],
            ),
            chat_template=chat_template,
            batching=Batching(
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
                only_train_transformer_layers=only_train_transformer_layers,
            ),
            updates=Updates(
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
    models_dir: ModelsDir = _MODELS_DIR,
    combine: Combine = None,
    format: Annotated[str, Option(help="text encodes records as prose.", **one_of("auto", "text"))] = "auto",
    encoding: flags.Encoding = "utf-8",
    log_level: flags.LogLevel = "info",
) -> None:
    """Tokenize text into an archive that train loads quickly."""
    with running(sys.stdout, log_level) as display:
        choice = _model_choice(model, model_name, models_dir)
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
        Argument(metavar="[RUN_OR_MODEL]", help="A run folder, a transformers folder or a hub name."),
    ] = None,
    *,
    model: Annotated[str | None, Option(metavar="NAME|DIR", help="The same as RUN_OR_MODEL.")] = None,
    run_name: Annotated[
        str | None, Option(metavar="NAME", help="Means the run folder checkpoint/NAME.")
    ] = None,
    model_name: ModelName = None,
    models_dir: ModelsDir = _MODELS_DIR,
    prompt: Annotated[str, Option(metavar="TEXT", help="Text to continue.", show_default=False)] = "",
    chat: Annotated[bool, Option("--chat", help="Reply to the prompt, through the chat template.")] = False,
    system: Annotated[str | None, Option(metavar="TEXT", help="The system turn of --chat.")] = None,
    reasoning: Annotated[
        bool, Option("--reasoning", help="With --chat, have the template leave room for reasoning.")
    ] = False,
    weights: Annotated[
        str | None,
        Option(help="Hold the weights in this type.  [default: fp32, or the run's]", **one_of(*WEIGHTS)),
    ] = None,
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
        choice = _model_choice(model, model_name, models_dir)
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


def _chosen_fields(choices: list[str]) -> dict[str, str]:
    """A bare name is that of the text."""
    fields: dict[str, str] = {}
    for choice in choices:
        field, name = choice.split("=", 1) if "=" in choice else ("text", choice)
        if (field := field.strip().lower()) not in FIELDS or field in fields or not name.strip():
            raise InputError(
                f"--field {choice} must be FIELD=NAME, with each of {', '.join(FIELDS)} at most once"
            )
        fields[field] = name
    if not is_one_form(fields):
        raise InputError(f"--field names {' and '.join(fields)}, which no one form of record has together")
    return fields


def _model_choice(model: str | None, model_name: str | None, models_dir: Path) -> ModelChoice:
    refuse_both("--model", model, "--model_name", model_name)
    return ModelChoice(model=model, model_name=model_name, models_dir=models_dir.expanduser())
