"""DGC under the Hugging Face Trainer, with no Horovod. It trains a small GPT-2 on characters.

torchrun --nproc-per-node 2 examples/trainer_ddp.py [--resume]
"""

import argparse
from pydoc_data.topics import topics

import torch
from transformers import GPT2Config, GPT2LMHeadModel, Trainer, TrainingArguments

from hvd_dgc import DGC, ddp

CONTEXT = 64


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--steps", type=int, default=300)
    parser.add_argument("--folder", default="trainer_checkpoints")
    parser.add_argument("--resume", action="store_true", help="from the folder's last checkpoint")
    args = parser.parse_args()

    text = torch.tensor(list("".join(topics.values()).encode()))  # Python's language reference
    examples = [{"input_ids": row, "labels": row} for row in text.split(CONTEXT)[:-1]]
    settings = TrainingArguments(  # which starts torch.distributed
        args.folder,
        max_steps=args.steps,
        gradient_accumulation_steps=2,
        use_cpu=not torch.cuda.is_available(),
        disable_tqdm=True,
    )
    sizes = {"vocab_size": 256, "n_positions": CONTEXT, "n_embd": 128, "n_layer": 2, "n_head": 4}
    model = GPT2LMHeadModel(GPT2Config(**sizes, bos_token_id=0, eos_token_id=0))
    optimizer = torch.optim.AdamW(model.parameters(), lr=2e-3)
    ddp.register(model, optimizer, DGC())

    trainer = Trainer(model, settings, train_dataset=examples, optimizers=(optimizer, None))
    trainer.train(resume_from_checkpoint=args.resume)
    batch = text[: 8 * CONTEXT].view(8, -1).to(model.device)
    print(f"Loss {model.eval()(batch, labels=batch).loss:.4f}; {optimizer.stats()}")


if __name__ == "__main__":
    main()
