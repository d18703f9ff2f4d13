"""The calls of a typical Horovod ImageNet script, on plain `horovod.torch`.

Its one change for DGC is the `compression` argument.
"""

import json
import sys
from pathlib import Path

import horovod.torch as hvd
import torch
from sklearn.datasets import load_digits
from torch import nn
from torch.utils.data import DataLoader, DistributedSampler, TensorDataset

from hvd_dgc import DGC

folder, epochs = Path(sys.argv[1]), int(sys.argv[2])
BASE_LR, WARM_UP_EPOCHS, BATCH, SUB_BATCHES = 0.01, 2, 8, 2

hvd.init()
torch.manual_seed(hvd.rank())
digits = load_digits()
data = TensorDataset(torch.tensor(digits.data / 16).float(), torch.tensor(digits.target))
sampler = DistributedSampler(data, hvd.size(), hvd.rank())
loader = DataLoader(data, batch_size=BATCH * SUB_BATCHES, sampler=sampler)

resume_from = len(list(folder.glob("epoch*.pt"))) if hvd.rank() == 0 else 0
resume_from = hvd.broadcast(torch.tensor(resume_from), root_rank=0, name="resume_from").item()

model = nn.Sequential(nn.Linear(64, 512), nn.LayerNorm(512), nn.ReLU(), nn.Linear(512, 10))
peak_lr = BASE_LR * SUB_BATCHES * hvd.size() / 4
optimizer = torch.optim.SGD(model.parameters(), lr=peak_lr, momentum=0.9, weight_decay=5e-5)
optimizer = hvd.DistributedOptimizer(
    optimizer,
    named_parameters=model.named_parameters(),
    compression=DGC(),
    backward_passes_per_step=SUB_BATCHES,
    op=hvd.Average,
    gradient_predivide_factor=1.0,
)
if resume_from and hvd.rank() == 0:
    checkpoint = torch.load(folder / f"epoch{resume_from}.pt", weights_only=True)
    model.load_state_dict(checkpoint["model"])
    optimizer.load_state_dict(checkpoint["optimizer"])
hvd.broadcast_parameters(model.state_dict(), root_rank=0)
hvd.broadcast_optimizer_state(optimizer, root_rank=0)

for epoch in range(resume_from, epochs):
    sampler.set_epoch(epoch)
    losses = []
    for index, (images, labels) in enumerate(loader):
        progress = min((epoch + (index + 1) / len(loader)) / WARM_UP_EPOCHS, 1)
        for group in optimizer.param_groups:
            group["lr"] = peak_lr * (progress * (hvd.size() - 1) + 1) / hvd.size()
        optimizer.zero_grad()
        sub_batches = list(zip(images.split(BATCH), labels.split(BATCH), strict=True))
        for x, y in sub_batches:
            loss = nn.functional.cross_entropy(model(x), y)
            losses.append(hvd.allreduce(loss.detach(), name="loss").item())
            (loss / len(sub_batches)).backward()
        optimizer.step()
    sums = hvd.allgather_object(sum(p.double().sum().item() for p in model.parameters()))
    if hvd.rank() == 0:
        state = {"model": model.state_dict(), "optimizer": optimizer.state_dict()}
        torch.save(state, folder / f"epoch{epoch + 1}.pt")
        record = {"loss": sum(losses) / len(losses), "sums": sums, **vars(optimizer.stats())}
        (folder / f"epoch{epoch + 1}.json").write_text(json.dumps(record))
