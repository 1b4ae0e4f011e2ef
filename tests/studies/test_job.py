import dataclasses

import jax
import numpy as np
import pandas
import pytest

import geoprobe as gp
from geoprobe.finders import table
from geoprobe.studies.probe.contexts import corpus
from geoprobe.studies.probe.options import ProbeOptions
from geoprobe.studies.probe.pipeline import ProbePipeline
from geoprobe.studies.probe.verdict.held_out import group_lexemes, hold_out_words
from tests import reference, tiny

pytestmark = pytest.mark.filterwarnings("ignore::geoprobe.Notice")


def test_the_causal_direction_holds_and_controls_number_and_a_random_one_does_not(tiny_run):
    assert set(table.FINDERS) - set(tiny_run.methods) == {"das", "linear-das", "probe"}
    causal, random = tiny_run.methods["causal"], tiny_run.methods["random"]
    assert causal.control["accuracy"] == 1 and causal.scores["total"] > 0.9
    assert causal.scores["subspace_info_share"] > 0.9 > 0.5 > random.scores["subspace_info_share"]
    assert causal.held_out["scores"]["subspace_info_share"] > 0.5
    for value in ("sg", "pl"):
        assert causal.control[f"do_opposite_{value}"] > 0.9 > random.control[f"do_opposite_{value}"]
    gap, low, high = causal.differences["random"]["subspace_info"]
    assert gap == pytest.approx(causal.scores["subspace_info"] - random.scores["subspace_info"])
    assert 0 < low < gap < high
    leace = tiny_run.methods["leace"].control
    assert leace["erased_probe_accuracy"] == leace["majority_accuracy"] < leace["probe_accuracy"]


def test_every_number_lies_in_its_interval_and_reaches_pandas(tiny_run):
    frame = pandas.DataFrame(tiny_run.to_rows()).set_index("method")
    assert not frame.isna().any().any()
    for name, result in tiny_run.methods.items():
        for field, value in (result.scores | result.control).items():
            assert (
                frame.at[name, f"{field}_low"] - 1e-9
                <= value
                <= frame.at[name, f"{field}_high"] + 1e-9
            )


def test_the_run_agrees_with_the_public_functions(tiny_run, tiny_model, number):
    result, rows, pool = tiny_run.methods["inlp"], tiny_run.examples, tiny_run.pool
    states, head = tiny_model.encode([row["context"] for row in rows]), tiny_model.head(number)
    reference.assert_scores(
        gp.evaluate(result.subspace, states, head),
        {field: result.scores[field] for field in ("total", "erasure", "containment")},
    )
    forms = np.array([tiny_model.tokenizer.words(row["forms"].split(" / ")) for row in rows])[
        ..., 0
    ]
    values = np.array([row["value"] == "pl" for row in rows])

    def plural_share(words):
        pair = np.take_along_axis(np.asarray(words), forms, 1)
        return pair[:, 1] / pair.sum(1)

    done = plural_share(gp.intervene(result.subspace, states, head, pool.states[pool.values == 1]))
    np.testing.assert_allclose([row["inlp_do_pl"] for row in rows], done, atol=2e-3)
    assert result.control["do_opposite_pl"] == pytest.approx((done[~values] > 0.5).mean())
    erased = plural_share(jax.nn.softmax(result.subspace.erase(states) @ head.embeddings.T))
    assert result.control["erased_accuracy"] == pytest.approx(((erased > 0.5) == values).mean())


@pytest.mark.parametrize("kind", ["examples", "test_examples", "text", "sampled"])
def test_no_sentence_is_in_two_splits(tiny_model, number, inputs, kind):
    examples = gp.read_examples(inputs / "examples.tsv", number)
    data = {
        "examples": {"examples": examples * 2},
        "test_examples": {"examples": examples, "test_examples": examples[:100]},
        "text": {"text": tiny.texts(300, 2) * 2},
        "sampled": {},
    }[kind]
    splits = ProbePipeline(tiny_model, ProbeOptions(concept=number, **data)).splits
    groups = [
        {e.group for e in split.examples} for split in (splits.train, splits.pool, splits.test)
    ]
    assert all(groups) and sum(map(len, groups)) == len(set.union(*groups))


def test_held_out_words_cannot_reach_the_fit(tiny_model, number, inputs):
    pipeline = ProbePipeline(
        tiny_model, ProbeOptions(concept=number, examples=inputs / "examples.tsv")
    )
    partition, train, head = pipeline.partition, pipeline.splits.train, pipeline.head
    trainer = dataclasses.replace(pipeline.trainer, cache=False)
    held_out = hold_out_words(
        trainer, partition, group_lexemes(trainer, number, partition), pipeline.splits.test
    )
    tokens = np.array([partition.tokens[word] for word in held_out.words])
    assert len(tokens) == 6
    facts = {
        e.fact for e, w in zip(train.examples, held_out.trainer.train.weights, strict=True) if w
    }
    assert facts.isdisjoint(held_out.words)

    scrambled = head.embeddings.at[tokens].set(head.embeddings[tokens[::-1]])
    changed = dataclasses.replace(held_out.trainer.head, embeddings=scrambled)
    for method in ("unembedding", "causal"):
        fit = dataclasses.replace(held_out.trainer, head=changed).fit(method)
        np.testing.assert_allclose(
            fit.subspace.read, held_out.trainer.fit(method).subspace.read, atol=1e-3
        )


@pytest.mark.slow
def test_three_unpaired_rare_values_use_every_position(tiny_model, tmp_path):
    rows = [
        "word\tvalue",
        "cat\tpet",
        "dog\tpet",
        "cook\tjob",
        "pilot\tjob",
        "cats\tmany",
        "dogs\tmany",
    ]
    (tmp_path / "nouns.tsv").write_text("\n".join(rows))
    run = gp.probe(
        tiny_model, gp.load_concept(tmp_path / "nouns.tsv"), methods=["leace"], tokens=9600
    )
    assert run.settings["rank"] == run.methods["leace"].subspace.rank == 2
    assert run.settings["source"]["every_position"]
    # Nouns come after the adjective, and the toy language picks them at random.
    assert sum(row["weight"] for row in run.examples if len(row["context"].split()) == 2) > 0.9
    assert "shares of that total mean little" in " ".join(run.notes)
    assert "almost nothing" in repr(run) and "job wins" in run.details()
    run.save(tmp_path / "run")


def test_a_given_direction_is_scored_like_the_method_that_found_it(
    tiny_run, tiny_model, number, inputs, tmp_path
):
    known = tiny_run.methods["causal"]
    np.save(tmp_path / "direction.npy", -3 * np.asarray(known.subspace.write).T)
    run = gp.probe(
        tiny_model, number, inputs / "examples.tsv", methods=[], subspace=tmp_path / "direction.npy"
    )
    assert run.methods["given"].scores == pytest.approx(known.scores, abs=1e-3)
    assert run.methods["given"].control == pytest.approx(known.control, abs=1e-3)


def test_small_data_and_a_fit_that_did_not_converge_are_warned_of(
    tiny_model, number, inputs, monkeypatch
):
    monkeypatch.setattr(table, "fit_rlace", lambda *a, **o: gp.fit_rlace(*a, **o, steps=1))
    run = gp.probe(
        tiny_model, number, inputs / "examples.tsv", methods=["rlace"], max_examples=80, cache=False
    )
    text = " ".join(repr(run).split())
    assert not run.methods["rlace"].converged and "rlace (!)" in text and "did not converge" in text
    assert "Using 80 of 400 examples" in text and "unreliable" in text


def test_another_choice_of_methods_skips_the_model_and_the_fits(
    tiny_run, tiny_folder, number, inputs, monkeypatch
):
    model = gp.load_model(tiny_folder)
    monkeypatch.setattr(model.network, "states", None)
    for name, finder in table.FINDERS.items():
        monkeypatch.setitem(table.FINDERS, name, finder._replace(fit=None))
    again = gp.probe(model, number, inputs / "examples.tsv", methods=["inlp", "causal"])
    assert all(row in tiny_run.to_rows() for row in again.to_rows())


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ({"rank": 33}, "above the states' width"),
        ({"methods": ["lace"]}, "no method 'lace'"),
        ({"subspace": gp.Subspace.from_basis([1, 0])}, "width 2"),
        ({"examples": [gp.Example(context=str(n), fact="is", value=0) for n in range(20)]}, "'pl'"),
        ({"examples": []}, "no examples"),
        ({"examples": "a.tsv", "text": "b.txt"}, "only one"),
        ({"test_examples": "absent.tsv"}, "absent.tsv"),
        ({"top_p": 0}, "top_p"),
        ({"rank": 33, "layer": 0}, "above the states' width"),
        ({"methods": ["das"]}, "das"),
        ({"by": "tense"}, "takes a column"),
        ({"ordinary_text": "absent.txt"}, "absent.txt"),
    ],
)
def test_mistakes_are_found_before_the_model_runs(idle_model, number, options, cause):
    with pytest.raises(gp.InputError, match=cause):
        gp.probe(idle_model, number, **options)


def test_without_a_mistake_the_model_runs(idle_model, number, inputs):
    for examples in (None, inputs / "examples.tsv"):
        with pytest.raises(ZeroDivisionError):
            gp.probe(idle_model, number, examples)


def test_a_repeated_run_does_not_run_the_model_until_an_input_changes(
    tiny_model, number, inputs, monkeypatch
):
    def run():
        with pytest.warns(gp.Notice) as notices:
            result = gp.probe(
                tiny_model, number, inputs / "examples.tsv", methods=["leace"], max_examples=200
            )
        assert [str(notice.message) for notice in notices] == result.notes
        return result.notes, result.details(), result.settings

    first = run()
    monkeypatch.setattr(type(tiny_model.network), "parts", property(lambda _: 1 / 0))
    assert run() == first
    monkeypatch.setattr(
        corpus,
        "format_example",
        lambda _, e, *__: dataclasses.replace(e, context=e.context[1:]),
    )
    with pytest.raises(ZeroDivisionError):
        run()
