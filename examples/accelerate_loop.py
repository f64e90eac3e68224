"""An Accelerate loop with accumulation and clipping, then generation, in 64 MiB for each process.

The model and data are random. It runs with `python`, `accelerate launch` or `torchrun --nproc-per-node 2`.
"""

import torch
from accelerate import Accelerator
from torch.utils.data import DataLoader
from transformers import LlamaConfig, LlamaForCausalLM

import snugfit

accelerator = Accelerator(gradient_accumulation_steps=2, cpu=not torch.accelerator.is_available())
config = LlamaConfig(hidden_size=32, intermediate_size=256, num_hidden_layers=4, num_attention_heads=4)
model = LlamaForCausalLM(config)
optimizer = torch.optim.AdamW(model.parameters(), fused=True)
loader = DataLoader(torch.randint(config.vocab_size, (8, 256)), batch_size=2)
model, optimizer, loader = accelerator.prepare(model, optimizer, loader)

budget = snugfit.Budget("64MiB", model, optimizer)
for ids in loader:
    with budget, accelerator.accumulate(model):
        accelerator.backward(model(input_ids=ids, labels=ids, use_cache=False).loss)
        if accelerator.sync_gradients:
            accelerator.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()
        optimizer.zero_grad()

with budget:
    tokens = accelerator.unwrap_model(model).eval().generate(ids[:1, :16], max_new_tokens=8)
accelerator.print(tokens[0, 16:].tolist(), budget.report(worst=True), sep="\n")
accelerator.end_training()
