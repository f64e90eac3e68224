"""`lm encode`: tokenizes text once, for any number of runs."""

from pathlib import Path

from snugfit.recipes.lm.corpus import Corpus
from snugfit.recipes.lm.pretrained import Pretrained, find_model
from snugfit.recipes.lm.settings import ModelChoice, TextSettings
from snugfit.text.archives import write_archive
from snugfit.training.display import Display, log


def encode(
    choice: ModelChoice, dataset: str, archive: Path, settings: TextSettings, display: Display
) -> None:
    corpus = Corpus(dataset, excluding=archive)
    source = find_model(choice)
    display.announce(f"Loading the tokenizer of {source}")
    chunks = corpus.chunks(Pretrained(source).encoder, settings, display)
    display.show("writing")
    write_archive(archive, chunks)
    log.info("Wrote %s", archive)
