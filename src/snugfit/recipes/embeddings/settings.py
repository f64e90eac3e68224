"""What `embeddings train` can be told. This module loads without torch."""

from dataclasses import dataclass
from pathlib import Path
from typing import Any

RECIPE = "embeddings"


@dataclass(frozen=True, kw_only=True)
class Shape:
    left_context: int
    right_context: int
    word_embedding_size: int
    hidden_layers: list[int]


SHAPE = Shape(left_context=2, right_context=2, word_embedding_size=64, hidden_layers=[32])

# The batch size and the noise exponent that go with each optimizer. SGD's are the original's.
OPTIMIZERS = {"adagrad": (512, 0.75), "sgd": (16, 0.0)}


@dataclass(frozen=True, kw_only=True)
class TrainSettings:
    corpus: str
    vocabulary: Path | None
    validation_file: str | None
    encoding: str
    min_count: int
    vocab_size: int
    shape: dict[str, Any]  # the fields of a Shape that were given
    padding: bool
    optimizer: str
    batch_size: int
    learning_rate: float
    noise_exponent: float
    fan_in: bool
    linear_decay: bool
    examples_limit: int | None
    validation_examples: int | None  # between validations
    keeps_best: bool
