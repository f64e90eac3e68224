"""A language pair that a tiny model learns in seconds: words come in one order, and have one translation."""

import random
from pathlib import Path

DICTIONARY = {"eins": "one", "zwei": "two", "drei": "three", "vier": "four", "fünf": "five", "笑": "laugh"}
FILES = "--source train.de --target train.en"
HELD_OUT = "--valid-source valid.de --valid-target valid.en"
_NARROW = "--embedding-size 16 --hidden-size 32 --max-decoding-length 8"
RNN = f"seq2seq train {FILES} --out run --device cpu {_NARROW}"
TINY = "--hparams_set transformer_tiny --hparams hidden_size=32,filter_size=64,num_hidden_layers=1"
TRANSFORMER = f"transformer train --out run --device cpu {TINY} --sample-every 0"


def write_corpus():
    chance = random.Random(0)
    for name, count in (("train", 160), ("valid", 12)):
        sentences = [sorted(chance.sample(list(DICTIONARY), chance.randint(2, 5))) for _ in range(count)]
        write(f"{name}.de", (" ".join(words) for words in sentences))
        write(f"{name}.en", (" ".join(map(DICTIONARY.get, words)) for words in sentences))


def write(name, lines):
    Path(name).write_text("".join(f"{line}\n" for line in lines), encoding="utf-8", newline="")


def read(name):
    return Path(name).read_text(encoding="utf-8").splitlines()


def save_tiny_t5(folder):
    import torch
    from tokenizers import Tokenizer, models, pre_tokenizers, processors
    from transformers import PreTrainedTokenizerFast, T5Config, T5ForConditionalGeneration

    words = ["<pad>", "</s>", "<unk>", "say:", *DICTIONARY, *DICTIONARY.values()]
    tokenizer = Tokenizer(models.WordLevel({word: id for id, word in enumerate(words)}, "<unk>"))
    tokenizer.pre_tokenizer = pre_tokenizers.WhitespaceSplit()
    tokenizer.post_processor = processors.TemplateProcessing("$A </s>", special_tokens=[("</s>", 1)])
    marks = {"pad_token": "<pad>", "eos_token": "</s>", "unk_token": "<unk>"}
    PreTrainedTokenizerFast(tokenizer_object=tokenizer, **marks).save_pretrained(folder)
    torch.manual_seed(0)
    sizes = {"d_model": 16, "d_kv": 8, "d_ff": 32, "num_layers": 1, "num_heads": 2}
    config = T5Config(vocab_size=len(words), decoder_start_token_id=0, **sizes)
    T5ForConditionalGeneration(config).save_pretrained(folder)
    return str(folder)
