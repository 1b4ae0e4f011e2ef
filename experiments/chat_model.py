"""A yes/no concept in a chat model, from prompt to trace to steering. It needs the torch extra.

The questions are model-written: "Tom hates tea. Does he like it? Yes or no?"
"""

import itertools
from typing import Any

import numpy as np
from absl import flags
from matplotlib.figure import Figure

import geoprobe as gp
from geoprobe.cli import common_flags
from geoprobe.cli.shell import Flags
from geoprobe.interventions.steering import count_concept_words
from geoprobe.models.model import Model
from geoprobe.results.storage.directories import check_destination
from geoprobe.studies.common.command import open_model
from support.launch import launch

_NAMES = ["Tom", "John", "Paul", "Mark", "David", "Peter"]
_VERBS = [("likes", "dislikes"), ("loves", "hates"), ("enjoys", "detests"), ("adores", "despises")]
_THINGS = ["tea", "jazz", "golf", "rice", "chess"]
_QUESTION = ". Does he like it? Yes or no?"
_REPLIES = 200


def define(values: flags.FlagValues) -> None:
    common_flags.define_model_flags(values, "HuggingFaceTB/SmolLM2-135M-Instruct", "A chat model.")


def _largest_gap(model: Model, rows: list[dict[str, Any]]) -> float:
    """Between our share of No in the choice and that of transformers, on some test rows."""
    import transformers

    network = transformers.AutoModelForCausalLM.from_pretrained(model.checkpoint.folder).float()
    tokenizer, gaps = transformers.AutoTokenizer.from_pretrained(model.checkpoint.folder), []
    for row in rows[:20]:
        chat = [{"role": "user", "content": row["asked"]}]
        tokens = tokenizer.apply_chat_template(
            chat, add_generation_prompt=True, return_tensors="pt"
        )
        logits = network(**tokens).logits[0, -1, tokenizer.convert_tokens_to_ids(["Yes", "No"])]
        gaps.append(abs(logits.softmax(0)[1].item() - row["p_no"]))
    return float(np.max(gaps))


def run(options: Flags) -> dict[str, Any]:
    check_destination(f"{options.out}/chat_model", "trace", options.overwrite)
    model, pairs = open_model(options, options.model), []
    for name, verbs, thing in itertools.product(_NAMES, _VERBS, _THINGS):
        sides = [
            (f"{name} | {v} | {thing} | {_QUESTION}", a)
            for v, a in zip(verbs, ("Yes", "No"), strict=True)
        ]
        for (base, base_answer), (source, source_answer) in (sides, sides[::-1]):
            pairs.append(
                dict(base=base, source=source, base_answer=base_answer, source_answer=source_answer)
            )
    task = gp.load_task(pairs)
    layers = range(0, model.layers, max(1, model.layers // 10))
    trace = gp.trace(
        model, task, layers=[*layers, model.layers - 1], compare=[], information=False, chat=True
    )
    print(trace, flush=True)

    rows = [
        {"prompt": p.base.text, "asked": p.base.text, "answer": p.base.answer.strip()}
        for p in task.pairs
    ]
    concept = gp.load_concept({"yes": ["Yes"], "no": ["No"]})
    found = gp.probe(model, concept, rows, methods=["pattern"], chat=True)
    replies = {}
    for value in (None, *concept.values):
        prompts = [row["asked"] for row in found.examples]
        texts = gp.steer(
            model, found, value, np.resize(prompts, _REPLIES).tolist(), max_tokens=1, top_p=1.0
        )
        replies[str(value)] = count_concept_words(texts, concept, "yes")._asdict()
    results = {"largest gap": _largest_gap(model, found.examples), "replies": replies}
    print(found, results, sep="\n")
    trace.save(f"{options.out}/chat_model", overwrite=options.overwrite)
    return results | {"trace": f"{options.out}/chat_model", "run": found.to_rows()}


def draw(results: dict[str, Any]) -> Figure:
    """The whole state's map."""
    return gp.load_trace(results["trace"]).figures()["map-whole"]


if __name__ == "__main__":
    launch("chat_model", __doc__, run, draw, shared=define)
