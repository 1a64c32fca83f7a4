"""``transformers.Trainer`` builds its own loaders. ``unstall.install()`` puts them on the engine; the loss is the same.

    pip install transformers accelerate
    python examples/transformers_trainer.py

The model is a tiny one made from a configuration, so nothing is downloaded.
"""

import os
import tempfile

import torch
import transformers

import unstall

VOCABULARY, LENGTH = 32, 12


class Counting(torch.utils.data.Dataset):
    """Sequences that count upwards."""

    def __len__(self):
        return 64

    def __getitem__(self, index):
        tokens = (index + torch.arange(LENGTH)) % VOCABULARY
        return {"input_ids": tokens, "labels": tokens, "worker": os.getpid()}


class NotingTrainer(transformers.Trainer):
    """Notes which workers the batches came from."""

    workers = frozenset()

    def training_step(self, model, inputs, *args, **kwargs):
        self.workers |= set(inputs.pop("worker").tolist())
        return super().training_step(model, inputs, *args, **kwargs)


def train(name):
    transformers.set_seed(0)
    sizes = {"vocab_size": VOCABULARY, "n_positions": LENGTH, "n_embd": 16, "n_layer": 1, "n_head": 2}
    model = transformers.GPT2LMHeadModel(transformers.GPT2Config(bos_token_id=0, eos_token_id=0, **sizes))
    with tempfile.TemporaryDirectory() as folder:
        arguments = transformers.TrainingArguments(
            folder,
            num_train_epochs=4,
            learning_rate=0.01,
            dataloader_num_workers=1,
            dataloader_pin_memory=torch.cuda.is_available(),
            remove_unused_columns=False,
            save_strategy="no",
            report_to="none",
            disable_tqdm=True,
        )
        trainer = NotingTrainer(model, arguments, train_dataset=Counting())
        trainer.remove_callback(transformers.PrinterCallback)
        result = trainer.train()
    print(f"{name}: {result.global_step} steps, loss {result.training_loss!r}, workers started: {len(trainer.workers)}")


if __name__ == "__main__":
    train("torch")
    unstall.install()
    train("unstall")
