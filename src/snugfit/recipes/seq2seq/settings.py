"""What `seq2seq train` can be told, and Texar's configurations. This module loads without torch."""

from dataclasses import dataclass
from pathlib import Path

from snugfit.recipes.translation.settings import Decoding

RECIPE = "seq2seq"
DECODING = Decoding(beam_size=10, length=60)


@dataclass(frozen=True, kw_only=True)
class Sizes:
    embedding_size: int
    hidden_size: int


@dataclass(frozen=True, kw_only=True)
class Files:
    source: Path | None = None
    target: Path | None = None
    valid_source: Path | None = None
    valid_target: Path | None = None
    test_source: Path | None = None
    test_target: Path | None = None
    source_vocab: Path | None = None
    target_vocab: Path | None = None


@dataclass(frozen=True, kw_only=True)
class TrainSettings:
    files: Files
    encoding: str
    min_count: int
    vocab_size: int
    max_length: int
    embedding_size: int | None  # None takes that of the run, or else of SIZES
    hidden_size: int | None
    dropout: float
    batch_size: int
    learning_rate: float
    learning_rate_decay: float
    clip_norm: float
    decoding: Decoding


SIZES = Sizes(embedding_size=256, hidden_size=256)
# At a constant rate the last model is much worse than the best, now and then.
RATE_DECAY = 1.0
# Texar's configurations are our defaults but for this decay. Its second one only spells out the first.
MODELS = {"config_model": 0.0, "config_model_full": 0.0}


def _toy_copy(data: Path) -> Files:
    train, dev, test = (data / "toy_copy" / part for part in ("train", "dev", "test"))
    return Files(
        source=train / "sources.txt",
        target=train / "targets.txt",
        valid_source=dev / "sources.txt",
        valid_target=dev / "targets.txt",
        test_source=test / "sources.txt",
        test_target=test / "targets.txt",
        source_vocab=train / "vocab.sources.txt",
        target_vocab=train / "vocab.targets.txt",
    )


def _iwslt14(data: Path) -> Files:
    folder = data / "iwslt14"
    return Files(
        source=folder / "train.de",
        target=folder / "train.en",
        valid_source=folder / "valid.de",
        valid_target=folder / "valid.en",
        test_source=folder / "test.de",
        test_target=folder / "test.en",
        source_vocab=folder / "vocab.de",
        target_vocab=folder / "vocab.en",
    )


# Each has its files within a data folder, and its epochs.
DATA_SETS = {"config_toy_copy": (_toy_copy, 4), "config_iwslt14": (_iwslt14, 15)}
