"""LoRA under Hugging Face's Trainer, with accumulation, clipping and evaluation, in 48 MiB.

The logits of one batch are 62 MiB. The model and data are random, so that this runs anywhere in seconds.
"""

import tempfile

import torch
from peft import LoraConfig, get_peft_model
from transformers import LlamaConfig, LlamaForCausalLM, Trainer, TrainingArguments

from snugfit.integrations.transformers import attach

config = LlamaConfig(hidden_size=64, intermediate_size=256, num_hidden_layers=4, num_attention_heads=4)
model = get_peft_model(LlamaForCausalLM(config), LoraConfig(r=8, task_type="CAUSAL_LM"))
examples = [{"input_ids": ids, "labels": ids} for ids in torch.randint(config.vocab_size, (10, 256))]

with tempfile.TemporaryDirectory() as folder:
    arguments = TrainingArguments(
        folder,
        per_device_train_batch_size=2,
        gradient_accumulation_steps=2,
        num_train_epochs=1,
        eval_strategy="epoch",
        dataloader_pin_memory=False,
    )
    trainer = Trainer(model, arguments, train_dataset=examples[:8], eval_dataset=examples[8:])
    budget = attach(trainer, "48MiB")  # the one new line
    trainer.train()
print(budget.report(worst=True))
