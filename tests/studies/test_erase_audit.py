"""The audit's probe and related text, against transformers and scikit-learn, and their formats."""

import dataclasses
import json
import shutil
from pathlib import Path

import huggingface_hub
import numpy as np
import pytest
import scipy.special
import sklearn.linear_model
import sklearn.pipeline
import sklearn.preprocessing
import torch
import transformers

import geoprobe as gp
from geoprobe.studies.erase import card, probing
from geoprobe.studies.erase.options import EraseOptions
from geoprobe.studies.erase.reference_text import load_related_text
from geoprobe.studies.erase.result import PROBE_SITES, NoProbeReason
from geoprobe.studies.erase.splitting import split_by_telling_words
from tests import hooked, tiny

pytestmark = pytest.mark.filterwarnings("ignore::geoprobe.Notice")

STORED = Path(__file__).parent.parent / "results"
ORDINARY_TEXT = [f"The {adjective} {noun}" for adjective in tiny.ADJECTIVES for noun in tiny.NOUNS]
NOUNS = [*tiny.NOUNS, "door", "river", "town", "hill", "gate", "wall", "road", "lake"]
"""14 cue words per value, as the summary advises for a probe."""


def build_number_task(nouns):
    words = {"sg": nouns, "pl": [f"{noun}s" for noun in nouns]}
    variables = hooked.NUMBER["variables"] | {"noun": words}
    return gp.load_task(hooked.NUMBER | {"variables": variables}, pairs=80)


def split_task(model, task):
    return split_by_telling_words(task, None, 1000, 0, model.tokenizer.decode)


def run_erase(model, task, **options):
    return gp.erase(
        model, task, ordinary_text=ORDINARY_TEXT, budget=0.5, methods=["pattern"], **options
    )


def render_views(erasure):
    views = repr(erasure), erasure._repr_html_(), card.render_card(erasure, False)
    return [" ".join(view.split()) for view in views]


@pytest.fixture(scope="module")
def erasure(tiny_model):
    return run_erase(tiny_model, build_number_task(NOUNS))


@pytest.fixture(scope="module")
def torch_models(erasure, tiny_folder, tmp_path_factory):
    erasure.export(export_directory := tmp_path_factory.mktemp("export") / "model")
    load = transformers.AutoModelForCausalLM.from_pretrained
    return {"before": load(tiny_folder), "after": load(export_directory)}


def compute_block_outputs(model, token_ids):
    outputs = []
    hooks = [
        block.register_forward_hook(lambda _, __, out: outputs.append(tiny.stream_of(out)[0, -1]))
        for block in tiny.blocks(model)
    ]
    with torch.no_grad():
        model(torch.tensor([token_ids]))
    for hook in hooks:
        hook.remove()
    return torch.stack(outputs).double().numpy()


def compute_reference_accuracy(states, labels, words):
    """Leave-one-word-out ridge in scikit-learn. Each argument starts with the axes (pairs, 2)."""
    correct_count = 0
    for word in np.unique(words):
        is_train = (words != word).all(axis=1)
        ridge = sklearn.linear_model.RidgeClassifier(probing.RIDGE_STRENGTH * 2 * is_train.sum())
        probe = sklearn.pipeline.make_pipeline(sklearn.preprocessing.StandardScaler(), ridge)
        probe.fit(np.concatenate(states[is_train]), labels[is_train].ravel())
        correct_count += (probe.predict(states[words == word]) == labels[words == word]).sum()
    return correct_count / labels.size


def test_probe_matches_scikit_learn_at_every_layer(erasure, torch_models, tiny_model):
    pairs = split_task(tiny_model, build_number_task(NOUNS)).test.pairs
    sentences = [sentence for pair in pairs for sentence in pair.sentences]
    labels = np.reshape([sentence.value for sentence in sentences], (-1, 2))
    cue_words = [sentence.text.split()[2] for sentence in sentences]
    lemmas = np.reshape([word.removesuffix("s") for word in cue_words], (-1, 2))
    assert erasure.probe["word_count"] == len(set(cue_words))
    for site, word_limit in zip(PROBE_SITES, (3, None), strict=True):
        texts = [" ".join(sentence.text.split()[:word_limit]) for sentence in sentences]
        sequences = tiny_model.tokenizer.prompts(texts)
        for when, model in torch_models.items():
            states = np.stack([compute_block_outputs(model, tokens) for tokens in sequences], 1)
            expected = [
                compute_reference_accuracy(layer.reshape(len(pairs), 2, -1), labels, lemmas)
                for layer in states
            ]
            assert [row[site] for row in erasure.probe[when]] == pytest.approx(expected)
            assert erasure.audit[when][site] == pytest.approx(max(expected))
            assert expected[erasure.audit[when][f"{site}_layer"]] == max(expected)
    best_accuracy = max(erasure.audit["after"][site] for site in PROBE_SITES)
    for view in render_views(erasure):
        assert f"its best accuracy is {best_accuracy:.0%}" in view
    assert "probe" in erasure.figures()


@pytest.mark.quick
def test_probe_reads_a_shared_direction_and_not_memorised_words():
    """Layer 0 encodes only word and frame identity; layer 1 also encodes the label."""
    rng = np.random.default_rng(0)
    pair_count, word_count, width = 200, 40, 64
    labels = np.tile([0, 1], (pair_count, 1))
    word_ids = 2 * rng.integers(word_count // 2, size=labels.shape) + labels
    word_vectors = rng.normal(size=(word_count, width))
    frame_vectors = rng.normal(size=(pair_count, 1, width))
    identity = word_vectors[word_ids] + frame_vectors
    states = np.stack([identity, identity + labels[..., None] * 2 * rng.normal(size=width)])
    states = states.transpose(0, 2, 1, 3).reshape(2, -1, width).astype(np.float32)
    accuracies = probing.cross_validate_probe(states, labels, word_ids // 4).mean(axis=1)
    assert accuracies[0] == pytest.approx(0.5, abs=0.2) and accuracies[1] > 0.95
    leaky_folds = np.tile(np.arange(pair_count)[:, None] % 10, 2)
    assert probing.cross_validate_probe(states, labels, leaky_folds)[0].mean() > 0.75


@pytest.mark.parametrize("split_name", ["train", "validation"])
def test_probe_excludes_words_that_the_edit_saw(tiny_model, split_name):
    splits = split_task(tiny_model, build_number_task(NOUNS))
    leaked_pairs = splits.test.pairs + getattr(splits, split_name).pairs
    leaky = splits._replace(test=dataclasses.replace(splits.test, pairs=leaked_pairs))
    dataset = probing.build_probe_dataset(leaky, [], tiny_model.tokenizer.decode)
    assert dataset.pair_indices.tolist() == list(range(len(splits.test.pairs)))
    all_seen = splits._replace(test=getattr(splits, split_name))
    reason = probing.build_probe_dataset(all_seen, [], tiny_model.tokenizer.decode)
    assert reason is NoProbeReason.TOO_FEW_WORDS
    kept_splits = splits._replace(**{split_name: splits.test})
    reason = probing.build_probe_dataset(splits, [kept_splits], tiny_model.tokenizer.decode)
    assert reason is NoProbeReason.TOO_FEW_WORDS


def test_too_few_words_give_no_number_and_the_advice_gives_one(erasure, tiny_model):
    small = run_erase(tiny_model, build_number_task(tiny.NOUNS))
    assert {row[site] for row in small.audit.values() for site in PROBE_SITES} == {None}
    for view in render_views(small):
        assert f"give {len(NOUNS)} or more cue words per value" in view
        assert "probe at the cue" not in view
    assert erasure.probe["skip_reason"] is None


@pytest.mark.parametrize(
    ("accuracy", "low", "expected"),
    [(0.94, 0.7, "still reads the concept"), (0.5, 0.3, "may still read the concept")],
)
def test_summary_reports_the_better_site_and_never_removal(erasure, accuracy, low, expected):
    last = {"probe_at_last": accuracy, "probe_at_last_low": low, "probe_at_last_high": 0.99}
    after = erasure.audit["after"] | {"probe_at_cue": 0.4} | last
    changed = dataclasses.replace(erasure, audit=erasure.audit | {"after": after})
    text = changed.create_report().format_answer()
    assert expected in text and f"{accuracy:.0%} ({low:.0%} to 99%), at the end" in text


def compute_mean_kl(torch_models, prompts, continuations):
    bits = []
    for prompt, continuation in zip(prompts, continuations, strict=True):
        token_ids = torch.tensor([prompt + continuation[:-1]])
        with torch.no_grad():
            before, after = (
                model(token_ids).logits[0, len(prompt) - 1 :].double().softmax(-1).numpy()
                for model in torch_models.values()
            )
        bits += list(scipy.special.rel_entr(before, after).sum(axis=1) / np.log(2))
    return np.mean(bits)


def test_default_related_text_continues_the_test_sentences(erasure, torch_models, tiny_model):
    test_split = split_task(tiny_model, build_number_task(NOUNS)).test
    related = load_related_text(tiny_model, None, test_split, EraseOptions(task=test_split))
    test_texts = [sentence.text for pair in test_split.pairs for sentence in pair.sentences]
    assert all(prompt in tiny_model.tokenizer.prompts(test_texts) for prompt in related.prompts)
    row = erasure.row_of()
    expected = compute_mean_kl(torch_models, related.prompts, related.tokens)
    assert row["related_side_effect"] == pytest.approx(expected, rel=1e-2)
    assert f"concept it is {row['related_side_effect']:.3f}" in (
        erasure.verdict.checks["side_effect"].text
    )
    for view in render_views(erasure):
        assert f"concept it is {row['related_side_effect']:.3f}, which includes the inten" in view


def test_user_related_text_is_measured_and_does_not_change_the_edit(
    erasure, torch_models, tiny_model, tmp_path
):
    lines = list(dict.fromkeys(tiny.texts(30, 3)))
    path = tmp_path / "related.txt"
    path.write_text("\n".join(lines))
    row = run_erase(tiny_model, build_number_task(NOUNS), related_text=path).row_of()
    assert row["left"] == erasure.row_of()["left"]
    openings = [tiny_model.tokenizer.opening] * len(lines)
    expected = compute_mean_kl(torch_models, openings, tiny_model.tokenizer.plain(lines))
    assert row["related_side_effect"] == pytest.approx(expected, rel=1e-2)


def test_intervals_stay_within_their_ranges(erasure):
    rows = [*erasure.rows, *erasure.curve, *erasure.audit.values(), *erasure.probe["after"]]
    maxima = dict.fromkeys(("left", "seen_left", "side_effect", "related_side_effect"), np.inf)
    maxima |= dict.fromkeys(("accuracy", *PROBE_SITES), 1)
    checked_fields = set()
    for row in rows:
        for field, maximum in maxima.items():
            if row.get(f"{field}_low") is not None:
                assert 0 <= row[f"{field}_low"] <= row[field] <= row[f"{field}_high"] <= maximum
                checked_fields.add(field)
    assert checked_fields >= maxima.keys() - {"side_effect"}


def test_format_1_opens_whole_and_hides_its_probe(tmp_path):
    stored = json.loads((STORED / "erasure-format-1/erasure.json").read_text())
    loaded = gp.load_erasure(STORED / "erasure-format-1")
    for key in ("notes", "example", "kept", "curve", "words", "matrices", "samples"):
        assert getattr(loaded, key) == stored[key]
    assert loaded.verdict.encode()["checks"] == stored["verdict"]["checks"]
    for row, stored_row in zip(loaded.rows, stored["rows"], strict=True):
        assert row.items() >= stored_row.items() and row["related_side_effect"] is None
    for when, stored_row in stored["audit"].items():
        for field, value in stored_row.items():
            assert loaded.audit[when][field.replace("probe", "seen_probe")] == value
        assert loaded.audit[when]["probe_at_cue"] is None
    for view in render_views(loaded):
        assert "fitted on the edit" in view and "run erase again" in view
        assert "probe at the" not in view and "never saw" not in view
        assert "On text about the concept it is not measured" in view
    loaded.save(tmp_path / "saved")
    assert gp.load_erasure(tmp_path / "saved").audit == loaded.audit
    assert loaded.settings["ordinary_text"]["column"] is None


def test_format_2_opens_whole_and_compares_with_format_1():
    stored = json.loads((STORED / "erasure-format-2/erasure.json").read_text())
    loaded = gp.load_erasure(STORED / "erasure-format-2")
    for key in ("settings", "rows", "audit", "probe", "curve", "words", "matrices", "samples"):
        assert getattr(loaded, key) == stored[key]
    for key in ("other_answers", "changes", "relearning", "added"):
        assert getattr(loaded, key) == stored[key]
    assert len(loaded.edits["trained"].updates) == 4 and loaded.edits["pattern"].subspaces
    assert stored["format"] == 2 and len(loaded.probe["after"]) == 2
    comparison = gp.compare(STORED / "erasure-format-1", loaded, names=["old", "new"])
    assert f"{loaded.row_of()['related_side_effect']:.3f}" in repr(comparison)


def test_card_has_the_licence_of_the_source_model(erasure, tiny_folder, tmp_path):
    source_directory = shutil.copytree(tiny_folder, tmp_path / "source")
    (source_directory / "README.md").write_text("---\nlicense: mit\n---\n")
    erasure.export(tmp_path / "model", model=gp.load_model(source_directory))
    assert huggingface_hub.metadata_load(tmp_path / "model/README.md")["license"] == "mit"
