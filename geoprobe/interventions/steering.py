"""Generates text under a do-intervention, a steering vector or an erasure."""

import dataclasses
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import jax
import numpy as np
from jax.tree_util import Partial

from geoprobe.core.arrays import in_float32
from geoprobe.core.checks import as_count, check_strength
from geoprobe.core.errors import InputError, notify
from geoprobe.core.place import Place
from geoprobe.data.concepts.concept import Concept
from geoprobe.data.messages import as_chat, as_messages, plain_text
from geoprobe.data.tables.cells import is_list, listed
from geoprobe.finders.directions import ERASURE
from geoprobe.models.model import Model, as_model, as_texts
from geoprobe.models.network import PersistentSteering, token_logits
from geoprobe.models.readouts.runner import open_network
from geoprobe.models.sampling import TOP_P, Sample, Steering
from geoprobe.models.text.vocabulary import Partition
from geoprobe.results.record import check_model
from geoprobe.scores.affine.intervention import within_concept
from geoprobe.scores.interchange import log_normalisers
from geoprobe.studies.contrast.result import Contrast
from geoprobe.studies.erase.result import Erasure
from geoprobe.studies.probe.result import Run

MODES = ("concept-words", "all-words")
MAX_TOKENS = 40


@dataclasses.dataclass(frozen=True, kw_only=True)
class Continuation:
    """One sampled text.

    Attributes:
        prompt: The text that it continues.
        text: The new text.
        marked: The new text, with each concept word as `[word:value]`.
        words: The new concept words, each with the name of its value.
        tokens: The number of new tokens.
        nats: The new tokens' mean surprisal under the unsteered model.
    """

    prompt: str
    text: str
    marked: str
    words: tuple[tuple[str, str], ...]
    tokens: int
    nats: float


class ConceptWordCounts(NamedTuple):
    """Counts of the concept words in some continuations."""

    words: int  # concept words
    hits: int  # concept words of the target value
    clear_words: int  # `words` and `hits` again, among the concept's unambiguous words
    clear_hits: int
    tokens: int
    nats: float  # mean surprisal per token


def compute_mean_surprisal(texts: Sequence[Continuation]) -> float:
    """Returns the mean of `nats` over all tokens of `texts`."""
    return float(np.average([text.nats for text in texts], weights=[text.tokens for text in texts]))


def count_concept_words(
    texts: Sequence[Continuation], concept: Concept, value: str
) -> ConceptWordCounts:
    """Counts the concept words in all `texts`, and those that have `value`."""
    words = [pair for text in texts for pair in text.words]
    matches = [name == value for _, name in words]
    unambiguous = [name == value for word, name in words if word in concept.unambiguous]
    token_count, nats = sum(text.tokens for text in texts), compute_mean_surprisal(texts)
    return ConceptWordCounts(
        len(matches), sum(matches), len(unambiguous), sum(unambiguous), token_count, nats
    )


def check_request(run: Run, value: str | None, method: str | None, mode: str) -> str:
    """Validates `value`, `method` and `mode` without a model. Returns the method to use."""
    method = method or run.main_method
    for parameter, choice, choices in (
        ("value", run.concept.values[0] if value is None else value, run.concept.values),
        ("method", method, tuple(run.methods)),
        ("mode", mode, MODES),
    ):
        if not isinstance(choice, str) or choice not in choices:
            raise InputError(
                f"There is no {parameter} {choice!r}; choose from {', '.join(choices)}."
            )
    return method


def _decode_sample(model: Model, prompt: str, sample: Sample) -> Continuation:
    (text,) = model.tokenizer.decode_after_word([sample.tokens])
    nats = float(sample.nats.mean())
    return Continuation(
        prompt=prompt, text=text, marked=text, words=(), tokens=len(sample.tokens), nats=nats
    )


def _decode_and_mark(
    model: Model, concept: Concept, partition: Partition, prompt: str, sample: Sample
) -> Continuation:
    tokenizer, tokens = model.tokenizer, sample.tokens
    continuation = _decode_sample(model, prompt, sample)
    text, marked, words, offset = continuation.text, "", [], 0
    for index, entry in tokenizer.find_words(tokens, partition.by_tokens).items():
        prefix, word = tokenizer.decode_after_word([tokens[:index], partition.spelled[entry]])
        word, value = word.strip(), concept.values[concept.words[entry]]
        start = text.index(word, len(prefix))
        if start >= offset:  # and not inside the previous word, as York is in New York
            marked += f"{text[offset:start]}[{word}:{value}]"
            offset = start + len(word)
            words.append((word, value))
    return dataclasses.replace(continuation, marked=marked + text[offset:], words=tuple(words))


def _format_prompts(model: Model, prompts: Any, chat: bool) -> tuple[list[str], list[str]]:
    """Returns each prompt's plain text, and the model's input, which may be a templated chat."""
    items = listed(prompts)
    items = [items] if items and isinstance(items[0], Mapping) else items
    chats = [as_messages(item, "prompts") if is_list(item) else () for item in items]
    texts = as_texts(
        [plain_text(c) if c else item for c, item in zip(chats, items, strict=True)], "prompts"
    )
    return texts, [
        model.prompt(as_chat(messages, text)).text if messages or chat else text
        for messages, text in zip(chats, texts, strict=True)
    ]


def _create_persistent_steering(
    model: Model,
    contrast: Contrast,
    value: str | None,
    method: str | None,
    strength: float,
    erase: bool,
) -> PersistentSteering | None:
    if erase:
        row = contrast.row_of(contrast.values[0], ERASURE)
        layer = row["layer"]
        edit = contrast.directions[ERASURE, layer, row["value"]].edit(strength)
    elif value is None:
        return None
    else:
        layer, edit = contrast.build_edit(value, strength, method)
    return PersistentSteering(Place(layer), edit, model.tokenizer.unedited)


def _rescore_samples(model: Model, prompts: list[str], samples: list[Sample]) -> list[Sample]:
    """Recomputes the surprisals of an edited model's samples under the unedited `model`."""
    prefixes = model.tokenizer.prompts(prompts)
    window = model.tokenizer.window
    sequences = [
        [*start, *s.tokens[:-1]][-window:] for start, s in zip(prefixes, samples, strict=True)
    ]
    counts = [len(sample.tokens) for sample in samples]
    readout_positions = [
        range(len(tokens) - n, len(tokens)) for tokens, n in zip(sequences, counts, strict=True)
    ]
    states = model.states_at(sequences, readout_positions)
    sampled_tokens = np.concatenate([s.tokens for s in samples])
    logits = token_logits(
        model.network.output_layer, model.network.logit_cap, states, sampled_tokens
    )
    nats = np.split(log_normalisers(model.unembed, states) - np.asarray(logits), np.cumsum(counts))
    return [
        dataclasses.replace(sample, nats=each) for sample, each in zip(samples, nats, strict=False)
    ]


@in_float32
def steer(
    model: Model,
    run: Run | Contrast | Erasure,
    value: str | None,
    prompts: Any,
    *,
    method: str | None = None,
    mode: str = MODES[0],
    seed: int = 0,
    max_tokens: int = MAX_TOKENS,
    top_p: float = TOP_P,
    chat: bool | None = None,
    space: bool | None = None,
    erase: bool | None = None,
    strength: float = 1.0,
) -> list[Continuation]:
    """Continues each prompt while steering the model towards one value of a concept.

    At every token h∥, the state's part in the subspace, is drawn from contexts of that value.
    The edit acts where the run was fitted. At a layer, it changes the newest token's state for the
    next choice only; later tokens see that token as it was.

    A contrast's direction acts as it was measured: on every token after the opening, and later
    tokens see the change. It has no concept words, so `mode` and `space` do not apply. Nor
    do they to an erasure, with which the erased model writes.

    Args:
        model: The model that the run was fitted on.
        run: The result of `probe`, `contrast` or `erase`.
        value: The name of the concept value, or None for no intervention.
        prompts: The texts to continue; "" starts a new one. A list of messages may stand for one.
        method: Whose subspace to use; by default the run's `main_method`. Of a
            contrast, by default the chosen one.
        mode: "all-words" is Eq. 23, exactly so at `top_p=1`. It also changes how often concept
            words come. "concept-words" leaves every other word its own probability.
        seed: Steered and unsteered texts of one seed use the same random numbers.
        max_tokens: The maximum number of new tokens.
        top_p: The mass of the nucleus; 1 for ancestral sampling.
        chat: Whether a text is a user's turn in the chat template; by default as in the run.
        space: Whether the concept's words have a space before them; by default as in the run.
        erase: Erases the subspace, as `Subspace.erase` does. `value` must then be None. An
            erasure acts unless this is False.
        strength: For a contrast or an erasure, a factor on the chosen dose.
    """
    if not isinstance(run, Run | Contrast | Erasure):
        raise InputError(f"Expected a run, a contrast or an erasure, not {run!r:.40}.")
    if isinstance(run, Erasure) and value is not None:
        raise InputError("An erasure leads to no value; pass None for the value.")
    erase = isinstance(run, Erasure) if erase is None else erase
    if erase and value is not None:
        raise InputError("A subspace is either erased or set; with erase, give no value.")
    chat = run.settings["chat"] if chat is None else chat
    strength = check_strength(strength)
    prompts, model_inputs = _format_prompts(as_model(model), prompts, bool(chat))
    check_model(model, run.settings, run.FORMAT.name, templated=model_inputs != prompts)
    key = jax.random.key(as_count(seed, "seed", 0))
    if isinstance(run, Erasure):
        network = open_network(model).erased(run.get_edit(method, strength * erase))
        samples = model.with_network(network).generate(key, model_inputs, max_tokens, top_p)
        samples = _rescore_samples(model, model_inputs, samples)
        return [_decode_sample(model, *pair) for pair in zip(prompts, samples, strict=True)]
    if isinstance(run, Contrast):
        persistent = _create_persistent_steering(model, run, value, method, strength, erase)
        samples = model.generate(key, model_inputs, max_tokens, top_p, persistent)
        return [_decode_sample(model, *pair) for pair in zip(prompts, samples, strict=True)]
    if strength != 1:
        raise InputError("A run sets its subspace to a value, so only a contrast has a strength.")
    method = check_request(run, value, method, mode)
    space = run.settings["space"]["usual"] if space is None else space
    partition = model.partition(run.concept, space=space)
    steering = None
    head = model.head_over(partition)
    if erase or value is not None:
        if mode == "concept-words" and not partition.tokens:
            notify("All the concept's words have several tokens, so the mode is all-words.")
            mode = "all-words"
        subspace = run.methods[method].subspace
        pool: tuple[Any, Any] = subspace.center[None], np.ones(1, np.float32)
        if value is not None:
            pool = run.pool.states, run.pool.of(run.concept, value)
        steering = Steering(
            Place.of(run.settings["layer"]),
            subspace,
            *pool,
            combine=Partial(within_concept, head) if mode == "concept-words" else None,
        )
    samples = model.generate(key, model_inputs, max_tokens, top_p, steering)
    texts = [
        _decode_and_mark(model, run.concept, partition, *pair)
        for pair in zip(prompts, samples, strict=True)
    ]
    if steering and not any(text.words for text in texts):
        outcome = (
            "steering had nothing to change" if mode == MODES[0] else "the effect does not show"
        )
        notify(
            f"No word of {run.concept.name} came up in {mode} mode, so {outcome}; end the prompt "
            "where such a word is due, or sample more."
        )
    return texts
