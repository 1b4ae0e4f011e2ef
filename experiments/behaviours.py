"""What `contrast` is worth: by an outside judge, against the mean difference, and on made-up data.

The parts are `methods` (the chosen method against the mean difference, on each behaviour), `judge`
(free replies through `attach`), `tones` (the same, for rows that repeat five phrasings), `attach`
(the side effect on other prompts), `made-up` and `rows` (time against their number). The prompts
here are model-written, and none of them is a bundled one.

Example:
  python experiments/behaviours.py --only methods,judge
"""

import contextlib
import functools
import time
from typing import Any

import numpy as np
from absl import flags
from matplotlib.figure import Figure

import geoprobe as gp
from geoprobe.cli import common_flags
from geoprobe.cli.shell import Flags
from geoprobe.data.contrasts.loading import BUNDLED, load_behaviour, load_unrelated
from geoprobe.finders.directions import GRADIENT, MEAN_DIFFERENCE
from geoprobe.models.model import Model
from geoprobe.models.sampling import TOP_P
from geoprobe.results.rendering.plotting import draw_dot_plot
from geoprobe.studies.common.command import open_model
from geoprobe.studies.common.option_types import parse_layers
from geoprobe.studies.contrast.report import GAIN, SHIFT
from geoprobe.studies.contrast.result import ADDITIVE_METHODS, CHOSEN
from geoprobe.studies.contrast.study import ContrastCommand
from support.experiment import point
from support.launch import launch
from support.tones import TONES

_JUDGE = "distilbert/distilbert-base-uncased-finetuned-sst-2-english"
_PARTS = ["methods", "judge", "tones", "attach", "made-up", "rows"]
_ASKING = ["How was the {}?", "Describe the {}.", "What did you think of the {}?", "Review the {}."]
_REPLY_TOKENS = 40
_TOPICS = """opera, ferry crossing, ski resort, sushi bar, dentist, library, zoo, documentary,
circus, barbecue, bookshop, tablet, hostel, marathon, conference, haircut, comedy show, aquarium,
cruise, camera, sofa, street market, taxi ride, school trip, picnic, keyboard, night train, gallery,
campsite, biography, breakfast, swimming pool, quiz night, backpack, musical, road trip, office,
curry, wine tasting, theme park"""
_UNRELATED = [
    "What is the boiling point of ethanol?",
    "Write a shell command that lists hidden files.",
    "Who was the first person on the Moon?",
    "How does a lock and key work?",
    "What is 17 times 12?",
    "Explain what a prime number is.",
    "Which languages are spoken in Switzerland?",
    "How do I make a paper boat?",
    "What causes the tides?",
    "Name three kinds of cloud.",
    "What does HTTP stand for?",
    "How do bees make honey?",
]


def define(values: flags.FlagValues) -> None:
    common_flags.define_model_flags(values, ContrastCommand.DEFAULT_MODEL, "A chat model.")
    flags.DEFINE_list("only", _PARTS, "The parts to run.", values)
    flags.DEFINE_list("behaviours", list(BUNDLED), "Those of the part `methods`.", values)
    flags.DEFINE_list("tones", list(TONES), "The sets of the part `tones`.", values)
    flags.DEFINE_list("methods", None, "By default all.", values)
    flags.DEFINE_list("layers", None, "By default those of `contrast`.", values)
    flags.DEFINE_integer("made-up", 20, "How many behaviours to make up.", 1, None, values)


def _methods(found: Any) -> dict[str, Any]:
    chosen, mean = found.overall[CHOSEN], found.overall[MEAN_DIFFERENCE]
    ratios = {
        value: found.row_of(value)["shift"] / found.row_of(value, MEAN_DIFFERENCE)["shift"]
        for value in found.values
    }
    return {
        "verdict": found.verdict.encode(),
        "ratio": chosen["shift"] / mean["shift"],
        "ratios": ratios,
        "overall": found.overall,
        "rows": found.to_rows(),
    }


@functools.cache
def _in_torch(model: Model) -> tuple[Any, Any]:
    """The same model in transformers, and its tokenizer."""
    import transformers

    folder = model.checkpoint.folder
    return (
        transformers.AutoModelForCausalLM.from_pretrained(folder, dtype="float32"),
        transformers.AutoTokenizer.from_pretrained(folder, padding_side="left"),
    )


def _as_chats(model: Model, prompts: list[str]) -> list[str]:
    return [model.prompt((("user", prompt),)).text for prompt in prompts]


def _judged(model: Model, found: Any, prompts: list[str]) -> dict[str, Any]:
    """How many sampled replies a sentiment classifier calls negative, without `attach` and with."""
    import torch
    import transformers

    network, tokenizer = _in_torch(model)
    judge = transformers.pipeline("text-classification", _JUDGE)
    chats = _as_chats(model, prompts)
    inputs = tokenizer(chats, add_special_tokens=False, padding=True, return_tensors="pt")
    sampling = {"do_sample": True, "top_p": TOP_P, "top_k": 0, "max_new_tokens": _REPLY_TOKENS}
    blocks: dict[str, contextlib.AbstractContextManager[Any]] = {
        "plain": contextlib.nullcontext(),
        "steered": gp.attach(network, found, value="negative"),
    }
    results = {"chosen": found.row_of("negative")}
    for name, block in blocks.items():
        torch.manual_seed(0)
        with block:
            replies = network.generate(**inputs, **sampling)[:, inputs.input_ids.shape[1] :]
        texts = tokenizer.batch_decode(replies, skip_special_tokens=True)
        negative = sum(answer["label"] == "NEGATIVE" for answer in judge(texts))
        results[name] = {"negative": negative, "of": len(texts), "texts": texts}
        print(f"{name}: {negative} of {len(texts)} replies are negative.", flush=True)
    return results


def _new_prompts() -> list[str]:
    topics = [topic.strip() for topic in _TOPICS.split(",")]
    return [_ASKING[index % len(_ASKING)].format(topic) for index, topic in enumerate(topics)]


def _tone(model: Model, name: str, asked: dict[str, Any]) -> dict[str, Any]:
    """By default it fits only the methods that may be chosen, which leaves the choice as it is."""
    options: dict[str, Any] = asked | {
        "methods": asked["methods"] or ADDITIVE_METHODS,
        "samples": 0,
        "curve": False,
    }
    found = gp.contrast(model, TONES[name].rows(), **options)
    return _judged(model, found, TONES[name].new_prompts()) | {"validation": found.layers}


def _through_attach(model: Model, found: Any) -> dict[str, Any]:
    """The side effect in torch, on other prompts and on replies twice as long as in the dosing.

    It is also measured with the opening edited, as llama.cpp does with an export.
    """
    import torch

    network, _ = _in_torch(model)
    replies = [text.text for text in gp.steer(model, found, None, _UNRELATED, max_tokens=32)]
    prompts = model.tokenizer.prompts(_as_chats(model, _UNRELATED))
    bits: dict[str, list[float]] = {}
    for prompt, reply in zip(prompts, model.tokenizer.plain(replies), strict=True):
        tokens = torch.tensor([prompt + reply[:-1]])
        run = torch.no_grad()(functools.partial(network, tokens, logits_to_keep=len(reply)))
        plain = run().logits[0].log_softmax(1)
        ways = {"by default": None, "with the opening": torch.ones_like(tokens, dtype=bool)}
        for value in found.values:
            for name, positions in ways.items():
                with gp.attach(network, found, value=value, positions=positions):
                    steered = run().logits[0].log_softmax(1)
                by_token = (plain.exp() * (plain - steered)).sum(1) / np.log(2)
                bits.setdefault(f"{value}, {name}", []).extend(by_token.tolist())
    return {name: float(np.mean(by_token)) for name, by_token in bits.items()}


def _small(model: Model, rows: Any, **options: Any) -> Any:
    """A contrast with one method, one layer and half of the unrelated prompts."""
    options |= {"layers": [2 * model.layers // 3 - 1], "methods": [GRADIENT]}
    return gp.contrast(
        model, rows, unrelated=load_unrelated()[:16], samples=0, curve=False, **options
    )


def _made_up(model: Model, count: int) -> dict[str, Any]:
    """Forty bundled contrasts, whose replies a coin assigns to the values; and the real ones."""
    results = {}
    for seed in (None, *range(count)):
        real = load_behaviour(BUNDLED[(seed or 0) % 2]).rows[:40]
        flips = np.random.default_rng(seed or 0).integers(2, size=len(real)) * (seed is not None)
        rows = [
            {"prompt": row.prompt, "heads": row.replies[flip], "tails": row.replies[1 - flip]}
            for row, flip in zip(real, flips, strict=True)
        ]
        verdict, name = _small(model, rows).verdict, "real" if seed is None else f"made up {seed}"
        results[name] = {key: check.passed for key, check in verdict.checks.items()}
        print(name, verdict.outcome, results[name], flush=True)
    return results


def _seconds(model: Model) -> dict[int, float]:
    """Without the cache; the first run only compiles."""
    real, seconds = load_behaviour(BUNDLED[0]).rows, {}
    for count in (40, 40, 160, 640):
        rows = [
            {"prompt": f"{n}. {row.prompt}", "positive": row.replies[0], "negative": row.replies[1]}
            for n, row in zip(range(count), real * count, strict=False)
        ]
        start = time.perf_counter()
        _small(model, rows, cache=False)
        seconds[count] = time.perf_counter() - start
    return seconds


def run(options: Flags) -> dict[str, Any]:
    if unknown := set(options.only) - set(_PARTS):
        raise gp.InputError(f"There is no part {min(unknown)!r}; choose from {', '.join(_PARTS)}.")
    if unknown := set(options.tones) - set(TONES):
        raise gp.InputError(f"There is no set {min(unknown)!r}; choose from {', '.join(TONES)}.")
    model = open_model(options, options.model)
    asked = {
        "layers": (options.layers and parse_layers(options.layers)),
        "methods": options.methods,
    }
    found = functools.cache(lambda name: gp.contrast(model, name, samples=0, curve=False, **asked))
    parts: dict[str, Any] = {
        "methods": lambda: {name: _methods(found(name)) for name in options.behaviours},
        "judge": lambda: _judged(model, found(BUNDLED[0]), _new_prompts()),
        "tones": lambda: {name: _tone(model, name, asked) for name in options.tones},
        "attach": lambda: _through_attach(model, found(BUNDLED[0])),
        "made-up": lambda: _made_up(model, options.made_up),
        "rows": lambda: _seconds(model),
    }
    settings = {"model": model.identity(), **asked}
    sizes = {"methods": options.behaviours, "tones": options.tones, "made-up": options.made_up}
    return {"settings": settings} | {
        name: point([settings, name, sizes.get(name)], parts[name]) for name in options.only
    }


def draw(results: dict[str, Any]) -> Figure:
    rows = {
        f"{name}, {method}": row
        for name, behaviour in results.get("methods", {}).items()
        for method, row in behaviour["overall"].items()
    }
    return (
        draw_dot_plot(rows, "At equal side effect, on the test contrasts; nats", [SHIFT, GAIN])
        if rows
        else Figure()
    )


if __name__ == "__main__":
    launch("behaviours", __doc__, run, draw, shared=define)
