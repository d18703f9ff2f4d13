"""Validation loss under DGC beside dense training, with the ranks as threads of one process.

python -m benchmarks.quality transformer --optimizer adamw --workers 4 --sparsity 0.99 0.999
"""

import argparse
import copy
import sys
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

import torch
from torch import Tensor, nn

from examples import image_data, language_model
from hvd_dgc import DGC, LAMB, LocalSGD, engine, rules
from hvd_dgc._torch.distributed import DGCOptimizer
from hvd_dgc._torch.sync import SyncOptimizer
from tests.threads import ThreadCommunicator, courier_over, on_ranks

OPTIMIZERS = {
    "sgd": lambda weights, lr: torch.optim.SGD(weights, lr, 0.9, weight_decay=1e-4),
    "adamw": lambda weights, lr: torch.optim.AdamW(weights, lr),
    "lamb": lambda weights, lr: LAMB(torch.optim.AdamW(weights, lr)),
}


@dataclass
class Task:
    model: nn.Module
    loss: Callable[[nn.Module, Tensor], Tensor]  # on the examples with these numbers
    examples: int
    validate: Callable[[nn.Module], str]


def text_task(model: nn.Module, tokens: Tensor, windows: int) -> Task:
    train, held_out = language_model.split(tokens)
    return Task(
        model,
        lambda model, starts: language_model.loss_at(model, train, starts),
        len(train) - language_model.CONTEXT,
        lambda model: f"loss {language_model.validation_loss(model, held_out, windows):.4f}",
    )


def transformer(_: Path) -> Task:
    return text_task(language_model.Transformer(), language_model.characters(), 512)


def distilgpt2(_: Path) -> Task:
    from transformers import AutoModelForCausalLM, AutoTokenizer

    name = "distilbert/distilgpt2"
    model = AutoModelForCausalLM.from_pretrained(name).eval()  # no dropout, so that runs compare
    model.register_forward_hook(lambda _, inputs, output: output.logits)
    tokens = AutoTokenizer.from_pretrained(name)(language_model.default_text()).input_ids
    return text_task(model, torch.tensor(tokens), 48)


def perceptron(folder: Path) -> Task:
    (images, labels), test = (map(torch.from_numpy, split) for split in image_data.load(folder))
    test_images, test_labels = test

    def validate(model: nn.Module) -> str:
        scores = model(test_images)
        loss, right = (
            nn.functional.cross_entropy(scores, test_labels),
            scores.argmax(1) == test_labels,
        )
        return f"loss {loss:.4f}, accuracy {right.float().mean():.2%}"

    layers = nn.Linear(images[0].numel(), 256), nn.ReLU(), nn.Linear(256, 256), nn.ReLU()
    return Task(
        nn.Sequential(nn.Flatten(), *layers, nn.Linear(256, 10)),
        lambda model, rows: nn.functional.cross_entropy(model(images[rows]), labels[rows]),
        len(images),
        validate,
    )


TASKS = {"transformer": transformer, "distilgpt2": distilgpt2, "perceptron": perceptron}


def run(task: Task, dgc: DGC | None, args: argparse.Namespace) -> str:
    """For dense steps, one worker takes the whole batch, which is the same as averaging."""
    generator = torch.Generator().manual_seed(args.seed)
    batches = torch.randint(task.examples, (args.steps, args.batch_size), generator=generator)

    def train(communicator: ThreadCommunicator) -> str:
        model = copy.deepcopy(task.model)
        optimizer = OPTIMIZERS[args.optimizer](model.parameters(), args.lr)
        if args.k_step:
            transports = courier_over(communicator), communicator
            optimizer = SyncOptimizer(optimizer, LocalSGD(args.k_step), dgc, *transports, None)
        elif dgc:
            optimizer = DGCOptimizer(optimizer, dgc, communicator)
        schedule = language_model.warm_up_and_decay(optimizer, args.steps)
        for batch in batches:
            optimizer.zero_grad()
            task.loss(model, batch[communicator.rank :: communicator.size]).backward()
            optimizer.step()
            schedule.step()
        if args.k_step:
            optimizer.finish()
        if communicator.rank:
            return ""
        with torch.no_grad():
            return task.validate(model) + (f", by {optimizer.stats().collective}" if dgc else "")

    workers = args.workers if dgc or args.k_step else 1
    torch.set_num_threads(1 if workers > 1 else THREADS)
    return on_ranks(workers, train)[0]


THREADS = torch.get_num_threads()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("task", choices=TASKS)
    parser.add_argument("--data", type=Path, default=Path("/usr/share/datasets/fashion-mnist"))
    parser.add_argument("--optimizer", choices=OPTIMIZERS, default="adamw")
    parser.add_argument("--lr", type=float, default=3e-3)
    parser.add_argument("--workers", type=int, default=4)
    parser.add_argument("--batch-size", type=int, default=32, help="over all workers")
    parser.add_argument("--steps", type=int, default=1200)
    parser.add_argument("--sparsity", type=float, nargs="+", default=[0, 0.99], help="0 is dense")
    parser.add_argument("--warm-up", type=float, nargs="+", help="the stages before the last")
    parser.add_argument("--rampup-step", type=int)
    parser.add_argument("--k-step", type=int, help="train with LocalSGD")
    parser.add_argument("--never-split", action="store_true")
    parser.add_argument("--seed", type=int, default=0)
    args = parser.parse_args()
    if args.never_split:
        engine.MIN_WORKERS_TO_SPLIT = sys.maxsize

    torch.manual_seed(args.seed)
    task = TASKS[args.task](args.data)
    for sparsity in args.sparsity:
        warm_up = args.warm_up or (rules.ADAM if sparsity <= 0.99 else rules.MOMENTUM).warm_up[:-1]
        dgc = DGC([*warm_up, sparsity], rampup_step=args.rampup_step) if sparsity else None
        print(f"sparsity {sparsity:g}: {run(task, dgc, args)}", flush=True)


if __name__ == "__main__":
    main()
