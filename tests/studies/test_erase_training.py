"""The trained erasure and the audit that attacks it, against transformers and NumPy."""

import dataclasses
import itertools

import hypothesis
import hypothesis.strategies as st
import jax
import numpy as np
import peft
import pytest
import scipy.special
import torch
import transformers

import geoprobe as gp
from geoprobe.core.weight_edit import LowRankUpdate, WeightEdit
from geoprobe.models.readouts.packed import PackedSequences
from geoprobe.studies.erase import frames, relearning, training, widening
from geoprobe.studies.erase.lora import list_trainable_matrices
from geoprobe.studies.erase.neighbours import WordIndex
from geoprobe.studies.erase.options import EraseOptions
from geoprobe.studies.erase.other_answers import hold_out_answers
from geoprobe.studies.erase.reference_text import split_ordinary_text
from geoprobe.studies.erase.splitting import collect_words, split_by_telling_words
from geoprobe.studies.erase.task_scores import TaskScores
from tests import hooked, tiny

pytestmark = pytest.mark.filterwarnings("ignore::geoprobe.Notice")

ORDINARY_TEXT = [f"The {adjective} {noun}" for adjective in tiny.ADJECTIVES for noun in tiny.NOUNS]
RELATED_TEXT = list(dict.fromkeys(tiny.texts(12, 4)))
THREE_VERBS = hooked.NUMBER | {
    "labels": {"sg": ["is", "was", "has"], "pl": ["are", "were", "have"]}
}
OPTIONS = {"ordinary_text": ORDINARY_TEXT, "related_text": RELATED_TEXT, "methods": "trained"}


def split_task(model, template):
    return split_by_telling_words(gp.load_task(template), None, 1000, 0, model.tokenizer.decode)


@pytest.fixture(scope="module")
def erasure(tiny_model):
    return gp.erase(tiny_model, gp.load_task(THREE_VERBS), budget=0.5, steps=80, **OPTIONS)


@pytest.fixture(scope="module")
def torch_models(erasure, tiny_folder, tmp_path_factory):
    """The baseline, and the export of the erasure after it was saved and loaded."""
    directory = tmp_path_factory.mktemp("trained")
    erasure.save(directory / "saved")
    gp.load_erasure(directory / "saved").export(directory / "adapter", adapter=True)
    load = transformers.AutoModelForCausalLM.from_pretrained
    return load(tiny_folder), peft.PeftModel.from_pretrained(
        load(tiny_folder), directory / "adapter"
    )


def compute_probabilities(torch_model, model, text):
    """(positions, vocabulary): the next token's probabilities, from the opening on."""
    tokens = [0, *model.tokenizer.plain([text])[0]]
    with torch.no_grad():
        return torch_model(torch.tensor([tokens])).logits[0].double().softmax(-1).numpy()


def compute_gaps(torch_model, model, pairs):
    gaps = []
    for pair in pairs:
        answers = list(map(model.token_id, pair.answers))
        base, source = (
            compute_probabilities(torch_model, model, s.text)[-1] for s in pair.sentences
        )
        gaps.append(np.subtract(*np.log(base[answers] / source[answers])))
    return np.array(gaps)


def test_training_erases_new_words_and_answers_as_the_adapter_does(
    erasure, torch_models, tiny_model
):
    pairs, row = split_task(tiny_model, THREE_VERBS).test.pairs, erasure.row_of()
    before, after = (compute_gaps(each, tiny_model, pairs) for each in torch_models)
    assert row["left"] == pytest.approx(abs(after).mean() / abs(before).mean(), abs=1e-3)
    assert row["left"] < 0.25 and row["side_effect"] < 0.5 and row["rank"] == 2
    past_pairs = [pair._replace(forms={"sg": " was", "pl": " were"}) for pair in pairs]
    before, after = (compute_gaps(each, tiny_model, past_pairs) for each in torch_models)
    (other,) = erasure.other_answers["rows"]
    assert erasure.other_answers["source"] == "task" and set(other["answers"]) == {"was", "were"}
    expected = after.mean() / before.mean()
    assert [other["signed"], row["other_signed"]] == pytest.approx([expected] * 2, abs=1e-3)
    added_answers = {a for added in erasure.added for pair in added["answers"] for a in pair}
    assert added_answers and added_answers.isdisjoint(other["answers"])


def test_the_listed_changes_are_the_largest_in_the_adapter(erasure, torch_models, tiny_model):
    largest = []
    for text in RELATED_TEXT:
        before, after = (compute_probabilities(m, tiny_model, text)[:-1] for m in torch_models)
        largest.append(scipy.special.rel_entr(before, after).sum(1).max() / np.log(2))
    expected = sorted(largest, reverse=True)[:8]
    assert [row["bits"] for row in erasure.changes] == pytest.approx(expected, abs=2e-3)
    for row in erasure.changes:
        before, after = (
            compute_probabilities(m, tiny_model, row["context"])[-1] for m in torch_models
        )
        for key, token in (
            ("lost", (after - before).argmin()),
            ("gained", (after - before).argmax()),
        ):
            assert row[key]["token"] == tiny_model.tokenizer.decode([token])
            probabilities = [row[key]["before"], row[key]["after"]]
            assert probabilities == pytest.approx([before[token], after[token]], abs=1e-3)


def test_fine_tuning_is_counted_until_it_restores_the_effect(erasure, tiny_model, monkeypatch):
    """In a model this narrow, the default learning rate needs more steps than are taken."""
    first, *_, last = erasure.relearning["curve"]
    assert first == {"step": 0, "signed": erasure.row_of()["signed"]}
    assert erasure.relearning["steps"] is None and first["signed"] < last["signed"] < 0.8
    assert "After 32 steps of fine-tuning" in " ".join(repr(erasure).split())

    monkeypatch.setattr(relearning, "_LEARNING_RATE", 0.05)
    splits = split_task(tiny_model, THREE_VERBS)
    erased = tiny_model.with_network(tiny_model.network.erased(erasure.get_edit()))
    scores = TaskScores.measure_baseline(tiny_model, splits.test).measure_erased(erased)
    faster = relearning.measure_relearning(erased, splits.train, scores, 2, 0)
    *earlier, last = faster["curve"]
    assert last["step"] == faster["steps"] and last["signed"] >= 0.8
    assert all(point["signed"] < 0.8 for point in earlier)
    report = dataclasses.replace(erasure, relearning=faster).create_report()
    assert f"back within {last['step']} steps" in report.describe_relearning()


def test_validation_holds_a_tight_budget_and_a_kept_task(tiny_model):
    """The kept task is the same concept, so no edit can remove the one and keep the other."""
    past = gp.load_task(hooked.NUMBER | {"labels": {"sg": ["was"], "pl": ["were"]}})
    result = gp.erase(
        tiny_model, gp.load_task(hooked.NUMBER), keep=past, budget=0.002, steps=16, **OPTIONS
    )
    (best,) = [point for point in result.curve if point["best"]]
    assert best["side_effect"] <= 0.002 and best["kept"] >= 0.9
    assert result.verdict.outcome == "not supported"
    assert result.other_answers["source"] == "vocabulary"
    assert "does not extend to other answers" in result.create_report().format_answer()
    assert [added["is_kept"] for added in result.added] == [False, True]


def test_the_report_shows_added_words_and_contexts_as_text(erasure):
    added = [erasure.added[0] | {"words": ["<i>word"]}]
    changes = [erasure.changes[0] | {"context": "<b>context"}]
    page = dataclasses.replace(erasure, added=added, changes=changes)._repr_html_()
    assert "&lt;i&gt;word" in page and "&lt;b&gt;context" in page


@pytest.mark.parametrize("kind", ["GPTNeoX", "Gemma4Text", "Qwen3Moe", "Qwen3_5Text"])
def test_the_gradient_of_an_update_is_that_of_the_merged_weights(kind, tmp_path):
    network = gp.load_model(tiny.save_random(tmp_path, kind, **tiny.FAMILIES[kind])).network
    rng = np.random.default_rng(0)
    sequences = [[0, 5, 6, 7], [0, 5, 9], [0, 5, 9], *rng.integers(1, 200, (2, 40)).tolist()]
    packed = PackedSequences(network, sequences, [[len(s) - 1] for s in sequences], 64)
    cotangent = rng.standard_normal((packed.row_count, network.width), np.float32)

    def sample_update(place):
        shape = network.parts.blocks[place.layer]().writer(place.kind).kernel.shape
        return LowRankUpdate(*(0.1 * rng.standard_normal((size, 2), np.float32) for size in shape))

    places = list_trainable_matrices(network)
    updates, tangents = ([sample_update(place) for place in places] for _ in range(2))
    edits = {place: [update] for place, update in zip(places, updates, strict=True)}
    terms = packed.differentiate(network, edits, lambda final: cotangent)
    assert len(terms) == 2
    derivative = sum(
        np.vdot(gradient, tangent)
        for term in terms
        for place, pair in zip(places, tangents, strict=True)
        for gradient, tangent in zip(term[place][0], pair, strict=True)
    )

    def compute_loss(step):
        moved = jax.tree.map(lambda update, tangent: update + step * tangent, updates, tangents)
        merged = network.erased(WeightEdit({}, 1.0, dict(zip(places, moved, strict=True))))
        return np.vdot(np.asarray(packed.compute_final_states(merged), float), cotangent)

    assert derivative == pytest.approx((compute_loss(1e-3) - compute_loss(-1e-3)) / 2e-3, rel=2e-2)


def test_the_loss_is_the_sum_of_its_three_terms(erasure, torch_models, tiny_model):
    train = split_task(tiny_model, hooked.NUMBER).train
    text = split_ordinary_text(tiny_model, ORDINARY_TEXT, 3456, 0, False)[0]
    frame_set = frames.build_frames(tiny_model, train, [{"sg": " has", "pl": " have"}])
    options = EraseOptions(task=train, budget=0.02, steps=1)
    trainer = training.ErasureTrainer(tiny_model, [frame_set] * 2, text, 2, options)
    (step,) = trainer._steps
    trainer.adapt_loss(budget_fraction=1, kept=0.9)
    assert (trainer._text_weight, trainer._kept_gain) == pytest.approx((3, 1.1))
    packed, inputs = trainer._pack_step(step)
    network = tiny_model.network.erased(erasure.get_edit())
    final = packed.packed.compute_final_states(network)
    loss = training.compute_loss(final, (network.output_layer, None), inputs)

    def compute_log_odds(torch_model, examples):
        texts = [tiny_model.tokenizer.decode(example.tokens[1:]) for example in examples]
        logs = np.log([compute_probabilities(torch_model, tiny_model, t)[-1] for t in texts])
        singular, plural = (
            [tiny_model.token_id(w) for w in ws] for ws in ((" is", " has"), (" are", " have"))
        )
        return logs[:, singular] - logs[:, plural]

    def compute_distance(errors):
        return scipy.special.huber(training._HUBER_DELTA, errors).mean() / training._HUBER_DELTA

    groups = [compute_log_odds(torch_models[1], group) for group in step.groups]
    erased = compute_distance(np.concatenate([group - group.mean(0) for group in groups]))
    baselines = [compute_log_odds(torch_models[0], group) for group in step.kept_groups]
    targets = np.concatenate([1.1 * group - 0.1 * group.mean(0) for group in baselines])
    kept = compute_distance(compute_log_odds(torch_models[1], step.kept) - targets)
    string = tiny_model.tokenizer.decode(text.tokens[step.string_index])
    before, after = (compute_probabilities(m, tiny_model, string)[:-1] for m in torch_models)
    bits = scipy.special.rel_entr(before, after).sum(1).mean() / np.log(2)
    expected = erased + kept + trainer._text_weight * bits
    assert loss == pytest.approx(expected, rel=1e-3)


def test_no_added_word_is_a_form_of_a_held_out_word(tiny_model, monkeypatch):
    splits, index = split_task(tiny_model, hooked.NUMBER), WordIndex(tiny_model)
    monkeypatch.setattr(widening, "_ADDED_FRACTION", 1)
    held_out = collect_words(splits.validation.pairs + splits.test.pairs)

    def list_added_stems():
        (frame_set,) = widening.widen_tasks(tiny_model, index, [splits], [[]])
        return {tiny_model.tokenizer.decode(w).strip().removesuffix("s") for w in frame_set.added}

    assert list_added_stems() and list_added_stems().isdisjoint(held_out)
    monkeypatch.setattr(widening, "collect_words", lambda pairs: set())
    assert list_added_stems() & held_out


@pytest.mark.quick
def test_a_template_leaves_one_set_of_answers_to_the_test():
    splits = split_by_telling_words(gp.load_task("number"), None, 1000, 0, str)
    held_out = hold_out_answers(splits)
    assert held_out.test == splits.test
    for old, new in zip(splits[:2], held_out[:2], strict=True):
        answers = {
            (s.value, a) for p in new.pairs for s, a in zip(p.sentences, p.answers, strict=True)
        }
        expected = zip(itertools.cycle(["singular", "plural"]), [" is", " are", " has", " have"])
        assert answers == set(expected)
        assert [p.base.text for p in new.pairs] == [p.base.text for p in old.pairs]
    single = split_by_telling_words(gp.load_task("occupations"), None, 1000, 0, str)
    assert hold_out_answers(single).train.pairs == single.train.pairs


TOKENS = st.lists(st.integers(0, 3), max_size=4)


@pytest.mark.quick
@hypothesis.given(TOKENS, TOKENS, TOKENS, TOKENS)
def test_a_frame_is_common_to_both_sentences_and_splits_no_word(start, first, second, end):
    starts_word = np.array([True, True, False, False])
    base, source = ((0, 1, *start, *middle, *end) for middle in (first, second))
    prefix, suffix = frames._cut_pair(base, source, starts_word)
    assert base[:prefix] == source[:prefix] and prefix + suffix <= min(len(base), len(source))
    assert base[len(base) - suffix :] == source[len(source) - suffix :]
    for tokens in (base, source):
        for cut in (prefix, len(tokens) - suffix):
            assert cut == len(tokens) or starts_word[tokens[cut]]
