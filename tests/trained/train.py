"""Trains the tiny models in this folder. Run it as `python -m tests.trained.train`.

Training amplifies the CPU's rounding, so another machine gets other weights. The tests therefore
read the stored ones, and never train. After a new training, run all of them.
"""

import tempfile
from pathlib import Path

import safetensors.torch
import torch

from tests import tiny


def copying_texts():
    for thing in tiny.THINGS:
        for copied, classified in tiny.sentences_about(thing):
            yield f"{''.join(copied)} {thing}"
            yield f"{''.join(classified)} {tiny.CLASSES[thing]}"


def train(name, model, batch, steps, parts, rate):
    """Each step takes one of `parts` slices of the batch. The weights are stored as float16."""
    optimiser = torch.optim.Adam(model.parameters(), rate)
    for step in range(steps):
        rows = batch[step % parts :: parts]
        optimiser.zero_grad()
        model(rows, labels=rows).loss.backward()
        optimiser.step()
    weights = model.transformer.half().state_dict()
    safetensors.torch.save_file(weights, tiny.TRAINED / f"{name}.safetensors")


def main():
    tiny.train_vocabulary(tiny.TRAINED)
    with tempfile.TemporaryDirectory() as folder:
        tokenizer = tiny.save_tokenizer(Path(folder), pad_token=tiny.EOS)

    def batch_of(texts):
        return tokenizer(texts, padding=True, return_tensors="pt").input_ids

    model = tiny.gpt2(len(tokenizer), n_layer=tiny.LAYERS["agreement"])
    batch = batch_of([tiny.EOS + text + tiny.EOS for text in tiny.texts(2048, 0)])
    train("agreement", model, batch, steps=400, parts=32, rate=5e-3)

    model = tiny.gpt2(len(tokenizer), n_layer=tiny.LAYERS["copying"])
    batch = batch_of([tiny.EOS + text for text in copying_texts()])
    train("copying", model, batch, steps=900, parts=11, rate=2e-3)


if __name__ == "__main__":
    main()
