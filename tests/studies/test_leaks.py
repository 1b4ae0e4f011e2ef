"""No context is in two splits, and labels come only from the word list."""

import dataclasses

import pytest

import geoprobe as gp
from geoprobe.data import splits
from geoprobe.studies.probe.options import ProbeOptions
from geoprobe.studies.probe.pipeline import ProbePipeline
from tests import tiny

pytestmark = pytest.mark.filterwarnings("ignore::geoprobe.Notice")


def create_example(context, fact="is", group="", value=0, **fields):
    return gp.Example(context=context, fact=fact, value=value, group=group, **fields)


def test_groups_sentences_and_contexts_all_join_examples():
    examples = [
        create_example("A cat", group="1"),
        create_example("A dog", group="2"),
        create_example("A kid", group="2"),
    ]
    examples += [
        create_example("a  dog", "was", "3"),
        create_example("A cow", suffix=" what it was"),
    ]
    examples += [create_example("A cow is what it", "was")]
    assert splits.find_group_ids(examples).tolist() == [0, 1, 1, 1, 2, 2]
    test = [create_example("A kid", "has"), create_example("A hen", group="1")]
    with pytest.warns(gp.Notice, match="Left out 2 of 6"):
        links, test_links = (list(map(splits.build_links, rows)) for rows in (examples, test))
        is_unlinked = splits.find_unlinked_rows(links, test_links, "contexts")
    assert is_unlinked.tolist() == [False, True, False, True, True, True]


def test_one_context_before_several_facts_stays_in_one_split(tiny_model, number, inputs):
    examples = [
        dataclasses.replace(e, fact=pair[e.value], foil=None, group="")
        for e in gp.read_examples(inputs / "examples.tsv", number)[:60]
        for pair in tiny.VERBS
    ]
    result = ProbePipeline(tiny_model, ProbeOptions(concept=number, examples=examples)).splits
    contexts = [
        {e.context for e in part.examples} for part in (result.train, result.pool, result.test)
    ]
    assert (
        sum(map(len, contexts)) == len(set.union(*contexts)) == len({e.context for e in examples})
    )


def test_text_is_kept_apart_from_the_test_examples(tiny_model, number, inputs):
    test = gp.read_examples(inputs / "examples.tsv", number)[:100]
    lines = [f"Now. {line}" for line in tiny.texts(100, 1)] + tiny.texts(300, 2)
    result = ProbePipeline(
        tiny_model, ProbeOptions(concept=number, text=lines, test_examples=test)
    ).splits
    seen = {
        e.context.removeprefix("Now. ") for e in [*result.train.examples, *result.pool.examples]
    }
    assert len(seen) > 100 and seen.isdisjoint(e.context for e in test)


def test_lines_with_one_context_stay_in_one_split(tiny_model, number):
    lines = [
        f"{c} {fact} {end}" for c, fact, *_ in tiny.sentences(300, 2) for end in ("here", "now")
    ]
    result = ProbePipeline(tiny_model, ProbeOptions(concept=number, text=lines)).splits
    assert {e.context for e in result.train.examples}.isdisjoint(
        e.context for e in result.test.examples
    )


def test_a_fact_with_a_leading_space_is_held_out_too(tiny_model, number, inputs):
    read = gp.read_examples(inputs / "examples.tsv", number)
    examples = [dataclasses.replace(e, fact=f" {e.fact}") for e in read]
    pipeline = ProbePipeline(tiny_model, ProbeOptions(concept=number, examples=examples))
    held_out = pipeline.held_out
    train = held_out.trainer.train
    facts = {e.fact.strip() for e in train.take(train.weights > 0).examples}
    assert len(facts) == len(held_out.words) == 6 and facts.isdisjoint(held_out.words)


def test_lexemes_that_share_a_form_are_one_through_any_chain(tiny_model, tmp_path):
    (tmp_path / "a.csv").write_text("a,b\nis,are\nwas,were\nhas,have\nwas,are\nruns,run\nhas,run\n")
    words = tiny_model.partition(gp.load_concept(tmp_path / "a.csv"))
    lexeme_ids = [
        words.lexemes[words.tokens[w]]
        for w in ["is", "are", "was", "were", "has", "have", "runs", "run"]
    ]
    assert (
        len(set(lexeme_ids[:4])) == len(set(lexeme_ids[4:])) == 1 and lexeme_ids[0] != lexeme_ids[4]
    )


def test_examples_of_another_list_take_this_lists_values(tiny_model, number, inputs, tmp_path):
    rows = [("pl", "sg"), *(pair[::-1] for pair in tiny.VERBS)]
    (tmp_path / "reversed.csv").write_text("\n".join(map(",".join, rows)))
    examples = gp.read_examples(inputs / "examples.tsv", gp.load_concept(tmp_path / "reversed.csv"))
    run = gp.probe(tiny_model, number, examples, methods=["leace"])
    assert "400 examples had the values of another word list" in " ".join(run.notes)
    assert all(number.values[number.words[row["fact"]]] == row["value"] for row in run.examples)
    (text,) = gp.steer(tiny_model, run, "pl", "The old cat near the door", max_tokens=1, top_p=0.5)
    assert text.words[0][1] == "pl"


def test_a_foil_outside_the_list_is_named_and_not_scored(number, tmp_path):
    (tmp_path / "a.csv").write_text("context,fact,foil\nA cat,is,NA\nA dog,is,aer\nA kid,is,were\n")
    with pytest.warns(gp.Notice, match="2 foils are not in the word list .'NA', 'aer'"):
        examples = gp.read_examples(tmp_path / "a.csv", number)
    assert [e.forms(number) for e in examples] == [("is", "are"), ("is", "are"), ("is", "were")]


def test_with_three_values_a_foil_competes_with_the_fact_alone(tiny_model, tmp_path):
    (tmp_path / "three.csv").write_text("a,b,c\nis,are,cat\nwas,were,dog\n")
    concept, examples = gp.load_concept(tmp_path / "three.csv"), []
    for context, fact, *_ in tiny.sentences(60, 5):
        # The verb has the wrong number, and still beats the noun.
        wrong = "are" if fact in dict(tiny.VERBS) else "is"
        examples += [create_example(context, wrong, value=int(wrong == "are"), foil="dog")]
        examples += [create_example(context, "cat", value=2, foil="is")]
    run = gp.probe(tiny_model, concept, examples, methods=["random"], seed=1)
    for row in run.examples:
        assert set(row["forms"].split(" / ")) == {row["fact"], row["foil"]}
        states = tiny_model.encode(row["context"])[0]
        fact, foil = (tiny_model.tokenizer.words([row[key]])[0][0] for key in ("fact", "foil"))
        embeddings = tiny_model.network.output_layer[0]
        assert row["correct"] == bool(states @ (embeddings[fact] - embeddings[foil]) > 0)
        assert sorted(row[f"p_{value}"] for value in "abc")[0] == 0
