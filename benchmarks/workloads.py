"""Five training steps, with random weights in fp32. Each gives a model and a function for its loss."""

import torch
import transformers
from torch import nn


def weight_bytes(model):
    return sum(tensor.nbytes for tensor in (*model.parameters(), *model.buffers()))


def _language_model(config, tokens):
    model = transformers.AutoModelForCausalLM.from_config(config)
    ids = torch.randint(config.vocab_size, (1, tokens))
    return model, lambda: model(input_ids=ids, labels=ids).loss


def _classifier(config):
    model = transformers.AutoModelForImageClassification.from_config(config)
    images, labels = torch.randn(16, 3, 224, 224), torch.randint(config.num_labels, (16,))
    return model, lambda: model(pixel_values=images, labels=labels).loss


def gpt2():
    return _language_model(transformers.GPT2Config(use_cache=False), 1024)


LLAMA = transformers.LlamaConfig(
    num_hidden_layers=12,
    hidden_size=384,
    intermediate_size=1024,
    num_attention_heads=6,
    vocab_size=49_152,
    tie_word_embeddings=True,
    use_cache=False,
)


def llama():
    return _language_model(LLAMA, 2048)


def vit():
    sizes = {"num_hidden_layers": 12, "hidden_size": 384, "intermediate_size": 1536, "num_attention_heads": 6}
    return _classifier(transformers.ViTConfig(**sizes))


def resnet():
    return _classifier(transformers.ResNetConfig())


class WordModel(nn.Module):
    def __init__(self, words=33_278, width=200):
        super().__init__()
        self.embedding = nn.Embedding(words, width)
        self.dropout = nn.Dropout(0.2)
        self.lstm = nn.LSTM(width, width)
        self.decoder = nn.Linear(width, words)

    def forward(self, ids):
        return self.decoder(self.dropout(self.lstm(self.dropout(self.embedding(ids)))[0]))


def words():
    model = WordModel()
    ids = torch.randint(model.embedding.num_embeddings, (401, 20))
    return model, lambda: nn.functional.cross_entropy(model(ids[:-1]).flatten(0, 1), ids[1:].flatten())


WORKLOADS = {workload.__name__: workload for workload in (gpt2, llama, vit, resnet, words)}
