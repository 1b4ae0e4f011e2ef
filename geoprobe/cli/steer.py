"""Continue a prompt without an intervention and with it, in both modes.

Concept words are marked [word:value]. The cost is in nats a token under the unsteered model.

Examples:
  geoprobe steer --run runs/number --value pl --prompt "The committee"
  geoprobe steer --run runs/number --value sg --count 200 --mode all-words
  geoprobe steer --run runs/number --erase --prompt "The keys to the cabinet"
  geoprobe steer --run runs/tone --value negative --strength 1.5 --prompt "How was the film?"
"""

import functools
from collections.abc import Callable
from typing import Any

from absl.flags import FlagValues

from geoprobe.cli import common_flags, compilations
from geoprobe.core.checks import check_strength
from geoprobe.core.display import visible, with_article
from geoprobe.core.errors import InputError
from geoprobe.finders.directions import ERASURE
from geoprobe.interventions.steering import (
    MAX_TOKENS,
    MODES,
    Continuation,
    check_request,
    compute_mean_surprisal,
    count_concept_words,
    steer,
)
from geoprobe.models.sampling import TOP_P
from geoprobe.results.base import load_result
from geoprobe.results.rendering.terminal import flatten_text
from geoprobe.studies.common.command import reopen_model
from geoprobe.studies.common.option_types import BOOLEAN, COUNT, NON_NEGATIVE_COUNT, STRING
from geoprobe.studies.common.options import Flags, Option, flag
from geoprobe.studies.contrast.result import Contrast
from geoprobe.studies.erase.result import Erasure
from geoprobe.studies.probe.result import Run

_MODE_DESCRIPTIONS = {
    "concept-words": "other words keep their probability",
    "all-words": "the whole softmax changes, as in the paper's Eq. 23",
}
_MAX_PRINTED = 5
_FLAGS = {
    "run": flag(None, STRING, "The directory of a saved run, contrast or erasure."),
    "value": flag(None, STRING, "The concept value to set."),
    "erase": flag(False, BOOLEAN, "Erase the subspace, in place of setting it."),
    "strength": flag(1.0, Option("float"), "For a contrast or an erasure, a factor on its dose."),
    "prompt": flag("", STRING, "The text to continue; by default a new one starts."),
    "method": flag(None, STRING, "Whose subspace to use; by default the main one."),
    "mode": flag(None, STRING, f"Only {' or '.join(MODES)}; by default both."),
    "count": flag(3, COUNT, f"Continuations; the first {_MAX_PRINTED} are printed."),
    "max_tokens": flag(MAX_TOKENS, COUNT, "The length of each."),
    "top_p": flag(TOP_P, Option("float"), "The nucleus; 1 samples ancestrally."),
    "seed": flag(0, NON_NEGATIVE_COUNT, "For sampling."),
    "chat": flag(None, BOOLEAN, "Make each prompt a user's turn in the chat template."),
    "space": flag(None, BOOLEAN, "Force a space before the words; --nospace none."),
}


def define_flags(values: FlagValues) -> None:
    """Defines the flags of `geoprobe steer`."""
    common_flags.define_flags(values, _FLAGS)
    common_flags.define_model_flags(values, None, "Where the run's model is now, if it has moved.")


def _create_sampler(result: Any, flags: Flags) -> Callable[..., list[Continuation]]:
    """Loads the model, and returns `steer` with the arguments bound that all sets share."""
    compilations.enable_cache()
    model = reopen_model(flags, result)
    names = ("method", "seed", "max_tokens", "top_p", "chat", "space")
    options = {name: getattr(flags, name) for name in names}
    return functools.partial(steer, model, result, prompts=[flags.prompt] * flags.count, **options)


def _format_intervention(result: Contrast | Erasure, flags: Flags) -> str:
    """Describes the intervention. Raises `InputError` for a value or method that `result` lacks."""
    if isinstance(result, Erasure):
        if flags.value is not None:
            raise InputError("An erasure leads to no value; leave out --value.")
        edit_row = result.row_of(flags.method)
        return f"Erased by {edit_row['method']} from {edit_row['matrices']} matrices"
    if flags.erase:
        return f"Erased at layer {result.get_steering_row(result.values[0], ERASURE)['layer']}"
    row = result.get_steering_row(flags.value, flags.method)
    return f"Towards {row['value']}, by {row['method']} at layer {row['layer']}"


def _steer_every_token(result: Contrast | Erasure, flags: Flags) -> None:
    strength = check_strength(flags.strength)
    steered_title = f"{_format_intervention(result, flags)}, strength {strength:g}"
    sample = _create_sampler(result, flags)
    for title, value, erase in (
        ("No intervention", None, False),
        (steered_title, flags.value, flags.value is None),
    ):
        texts = sample(value, erase=erase, strength=strength)
        print(visible(title))
        for text in texts[:_MAX_PRINTED]:
            print(f"  > {flatten_text(text.prompt)} → {flatten_text(text.text)}")
        print(f"  {compute_mean_surprisal(texts):.2f} nats a token.\n")


def _steer_concept(run: Run, flags: Flags) -> None:
    if flags.strength != 1:
        raise InputError("--strength scales the dose of a contrast; a run has none.")
    modes = [flags.mode] if flags.mode else MODES
    check_request(run, flags.value, flags.method, modes[0])
    sample = _create_sampler(run, flags)
    is_chat = run.settings["chat"] if flags.chat is None else flags.chat
    counted_value = flags.value or run.concept.values[0]

    def print_texts(title: str, texts: list[Continuation]) -> None:
        print(visible(title))
        for text in texts[:_MAX_PRINTED]:
            line = text.prompt.rstrip(" \t") + (" → " if is_chat else "") + text.marked
            print("  >", visible(line.replace("\n", " ⏎ ")))
        counts = count_concept_words(texts, run.concept, counted_value)
        summary = f"{counts.hits} of {counts.words} concept words"
        if counts.clear_words:
            summary += f" ({counts.clear_hits} of {counts.clear_words} unambiguous ones)"
        print(f"  {summary} are {visible(counted_value)}; {counts.nats:.2f} nats a token.\n")

    print_texts("No intervention", sample(None, mode=modes[0]))
    intervention = "Erased" if flags.erase else f"do({flags.value})"
    for mode in modes:
        texts = sample(flags.value, mode=mode, erase=flags.erase)
        print_texts(f"{intervention}, {mode}: {_MODE_DESCRIPTIONS[mode]}", texts)


def main(flags: Flags) -> None:
    """Prints continuations of the prompt without the saved result's intervention, and with it."""
    for name in flags.given & _FLAGS.keys():
        _FLAGS[name].check(getattr(flags, name), f"--{name.replace('_', '-')}")
    result = load_result(flags.run) if flags.run else None
    has_one_action = flags.erase != (flags.value is not None)
    if result is None or not (has_one_action or isinstance(result, Erasure)):
        raise InputError("steer needs --run, and either --value or --erase; see --help.")
    if isinstance(result, Run):
        _steer_concept(result, flags)
    elif isinstance(result, Contrast | Erasure):
        _steer_every_token(result, flags)
    else:
        kind = with_article(result.FORMAT.name)
        raise InputError(f"{flags.run} holds {kind}; pass a run, a contrast or an erasure.")
