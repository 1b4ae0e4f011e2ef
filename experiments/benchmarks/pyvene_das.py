"""pyvene's DAS at some sites, on CausalGym's schedule. It runs in an environment of its own.

It reads a JSON job on standard input, and prints each site's seconds and log odds as JSON.
"""

import json
import random
import sys
import time
from typing import Any

import pyvene
import torch
import transformers

_STEPS, _BATCH, _TEST_BATCH, _RATE = 100, 4, 50, 5e-3


def _inputs(sequences: list[list[int]]) -> dict[str, Any]:
    rows = [torch.tensor(sequence) for sequence in sequences]
    pad = torch.nn.utils.rnn.pad_sequence
    return {
        "input_ids": pad(rows, True),
        "attention_mask": pad(list(map(torch.ones_like, rows)), True),
    }


def _swap(
    intervenable: Any, pairs: list[dict], region: int, plain: bool = False
) -> tuple[Any, Any]:
    """The last token's logits before the swap, if `plain`, and after it."""
    base, source = (_inputs([pair[side] for pair in pairs]) for side in ("base", "source"))
    places = tuple(
        [[[pair[key][region]] for pair in pairs]] for key in ("source_sites", "base_sites")
    )
    outputs = intervenable(base, [source], {"sources->base": places}, output_original_output=plain)
    last = torch.arange(len(pairs)), base["attention_mask"].sum(1) - 1
    return outputs[0].logits[last] if plain else None, outputs[1].logits[last]


def _fit_and_score(model: Any, job: dict[str, Any], layer: int, region: int) -> float:
    site = {"layer": layer, "component": "block_output", "low_rank_dimension": 1}
    config = pyvene.IntervenableConfig(site, pyvene.LowRankRotatedSpaceIntervention)
    intervenable = pyvene.IntervenableModel(config, model)
    intervenable.disable_model_gradients()
    optimiser = torch.optim.Adam(intervenable.get_trainable_parameters(), _RATE)
    schedule = transformers.get_linear_schedule_with_warmup(optimiser, _STEPS // 10, _STEPS)
    order = random.Random(0).sample(job["train"] * _STEPS * _BATCH, _STEPS * _BATCH)
    for step in range(_STEPS):
        pairs = order[step * _BATCH : (step + 1) * _BATCH]
        targets = torch.tensor([pair["answers"][1] for pair in pairs])
        optimiser.zero_grad()
        torch.nn.functional.cross_entropy(_swap(intervenable, pairs, region)[1], targets).backward()
        optimiser.step()
        schedule.step()
    total = 0.0
    with torch.no_grad():
        for begin in range(0, len(job["test"]), _TEST_BATCH):
            pairs = job["test"][begin : begin + _TEST_BATCH]
            before, after = _swap(intervenable, pairs, region, plain=True)
            answers = torch.tensor([pair["answers"] for pair in pairs])
            total += float((after - before).gather(1, answers).diff().sum())
    return total / len(job["test"])


def main() -> None:
    job = json.load(sys.stdin)
    model = transformers.AutoModelForCausalLM.from_pretrained(job["folder"]).float().eval()
    model.config.use_cache = False
    results = []
    for layer, region in job["sites"]:
        start = time.perf_counter()
        log_odds = _fit_and_score(model, job, layer, region)
        seconds = time.perf_counter() - start
        results.append({"layer": layer, "region": region, "log_odds": log_odds, "seconds": seconds})
    print(json.dumps(results))


if __name__ == "__main__":
    main()
