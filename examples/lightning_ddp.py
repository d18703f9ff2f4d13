"""DGC under PyTorch Lightning, with no Horovod.

torchrun --nproc-per-node 2 examples/lightning_ddp.py [--resume FOLDER/last.ckpt]
"""

import argparse
import os

import image_data
import lightning
import torch
from torch import Tensor, nn
from torch.utils.data import DataLoader, TensorDataset

from hvd_dgc import DGC, ddp


class Classifier(lightning.LightningModule):
    def __init__(self) -> None:
        super().__init__()
        self.layers = nn.Sequential(nn.Flatten(), nn.Linear(64, 512), nn.ReLU(), nn.Linear(512, 10))

    def training_step(self, batch: list[Tensor]) -> Tensor:
        images, labels = batch
        return nn.functional.cross_entropy(self.layers(images), labels)

    def configure_optimizers(self) -> torch.optim.Optimizer:
        optimizer = torch.optim.SGD(self.parameters(), lr=0.05, momentum=0.9)
        ddp.register(self.trainer.model, optimizer, DGC())
        return optimizer


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--epochs", type=int, default=20)
    parser.add_argument("--folder", default="lightning_checkpoints")
    parser.add_argument("--resume", help="a checkpoint")
    args = parser.parse_args()

    train, test = (TensorDataset(*map(torch.from_numpy, split)) for split in image_data.load(None))
    model = Classifier()
    trainer = lightning.Trainer(
        strategy="ddp",
        devices=int(os.environ["LOCAL_WORLD_SIZE"]),
        max_epochs=args.epochs,
        accumulate_grad_batches=2,
        gradient_clip_val=1.0,
        callbacks=lightning.pytorch.callbacks.ModelCheckpoint(args.folder, "last"),
        logger=False,
        enable_progress_bar=False,
    )
    trainer.fit(model, DataLoader(train, batch_size=32, shuffle=True), ckpt_path=args.resume)
    images, labels = test.tensors
    accuracy = (model.layers(images).argmax(1) == labels).float().mean()
    print(f"Accuracy {accuracy:.2%}; {trainer.optimizers[0].stats()}")


if __name__ == "__main__":
    main()
