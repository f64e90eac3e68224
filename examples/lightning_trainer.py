"""A classifier of 20,000 classes under Lightning, with accumulation, clipping and validation, in 48 MiB.

The logits of one batch are 78 MiB. The data are random, so that this runs anywhere in seconds.
"""

import lightning
import torch
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

from snugfit.integrations.lightning import attach

CLASSES = 20_000


class Classifier(lightning.LightningModule):
    def __init__(self):
        super().__init__()
        layers = [module for _ in range(8) for module in (nn.Linear(64, 64), nn.GELU())]
        self.layers = nn.Sequential(*layers, nn.Linear(64, CLASSES))

    def training_step(self, batch):
        inputs, labels = batch
        return nn.functional.cross_entropy(self.layers(inputs), labels)

    def validation_step(self, batch):
        self.log("val_loss", self.training_step(batch), prog_bar=True)

    def configure_optimizers(self):
        return torch.optim.AdamW(self.parameters())


def batches(count):
    rows = 1024 * count
    return DataLoader(TensorDataset(torch.randn(rows, 64), torch.randint(CLASSES, (rows,))), batch_size=1024)


trainer = lightning.Trainer(
    max_epochs=1,
    devices=1,
    accumulate_grad_batches=2,
    gradient_clip_val=1.0,
    logger=False,
    enable_checkpointing=False,
)
budget = attach(trainer, "48MiB")  # the one new line
trainer.fit(Classifier(), batches(4), batches(1))
print(budget.report(worst=True))
