"""Trains for many epochs on every GPU that Lightning finds."""

import lightning
import torch
from small_gpt import Gpt, batches


class Module(lightning.LightningModule):
    def __init__(self):
        super().__init__()
        self.model = Gpt()

    def training_step(self, tokens):
        loss = self.model(tokens)
        self.log("loss", loss, prog_bar=True, sync_dist=True)
        return loss

    def validation_step(self, tokens):
        self.log("validation_loss", self.model(tokens), sync_dist=True)

    def configure_optimizers(self):
        return torch.optim.AdamW(self.parameters())


trainer = lightning.Trainer(accelerator="gpu", precision="bf16-mixed", max_epochs=100, gradient_clip_val=1.0)
trainer.fit(Module(), batches(100), batches(2))
