"""Names a missing package of the train extra. A command imports only those that it uses."""

from importlib.util import find_spec

# By the first part of a module's name.
_TRAIN_EXTRA = {
    "accelerate": "accelerate",
    "bitsandbytes": "bitsandbytes",
    "datasets": "datasets",
    "filelock": "filelock",
    "google": "protobuf",
    "google_crc32c": "google-crc32c",
    "matplotlib": "matplotlib",
    "peft": "peft",
    "pyarrow": "pyarrow",
    "rich": "rich",
    "rouge_score": "rouge-score",
    "sacrebleu": "sacrebleu",
    "safetensors": "safetensors",
    "tensorboard": "tensorboard",
    "tokenizers": "tokenizers",
    "transformers": "transformers",
    "typer": "typer",
}


def require_modules(*names: str) -> None:
    """Fails now for modules that are imported late, so that no work is lost for want of one."""
    for name in names:
        if find_spec(name) is None:
            raise ModuleNotFoundError(f"No module named {name!r}", name=name)


def advice_on_missing(error: BaseException) -> str | None:
    """What to tell the user, if the error is the lack of a package of the train extra."""
    module = (error.name or "") if isinstance(error, ModuleNotFoundError) else ""
    if (package := _TRAIN_EXTRA.get(module.partition(".")[0])) is None:
        return None
    return (
        f"this command needs {package}. Install that, or snugfit's whole train extra: "
        'in its folder, run pip install ".[train]"'
    )
