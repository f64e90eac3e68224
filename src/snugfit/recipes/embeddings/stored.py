"""What a checkpoint of `embeddings train` holds besides the weights' values."""

from dataclasses import fields
from pathlib import Path

from snugfit.errors import InputError
from snugfit.recipes.embeddings.model import WindowRanker
from snugfit.recipes.embeddings.settings import Shape
from snugfit.recipes.embeddings.vectors import Vectors
from snugfit.recipes.embeddings.vocabulary import Vocabulary
from snugfit.training.checkpoints import Checkpoint

VOCABULARY = "vocab.txt"


def vocabulary_and_shape(checkpoint: Checkpoint) -> tuple[Vocabulary, Shape]:
    if VOCABULARY not in checkpoint.files:
        raise InputError(f"{checkpoint.path} is not a checkpoint of `snugfit embeddings train`")
    shape = Shape(**{field.name: checkpoint.config[field.name] for field in fields(Shape)})
    return Vocabulary(checkpoint.files[VOCABULARY].split()), shape


def vectors_of_checkpoint(path: Path) -> Vectors:
    checkpoint = Checkpoint.open(path)
    vocabulary, shape = vocabulary_and_shape(checkpoint)
    model = WindowRanker(len(vocabulary.words), shape)
    checkpoint.restore_weights(model)
    return Vectors(vocabulary.words, model.vectors.weight.detach().numpy())
