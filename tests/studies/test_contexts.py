import jax
import numpy as np
import pytest
import scipy.special

import geoprobe as gp
from geoprobe.scores.affine.forced_choice import choose
from geoprobe.studies.common.text import sequences as strings
from geoprobe.studies.common.text.weighted_contexts import WeightedContexts
from geoprobe.studies.probe.contexts import datasets, running_text
from geoprobe.studies.probe.contexts.running_text import trim_heavy_strings
from geoprobe.studies.probe.scoring import candidates
from tests import reference, tiny

pytestmark = pytest.mark.filterwarnings("ignore::geoprobe.Notice")


def test_thinning_keeps_weighted_sums_unbiased_and_the_heaviest_rows():
    weights = np.random.default_rng(0).pareto(1, 300)
    contexts = WeightedContexts(
        states=np.arange(300.0)[:, None], weights=weights, groups=np.arange(300)
    )
    draws = [contexts.subsample(40, seed) for seed in range(300)]
    assert all(len(draw) == 40 and weights.argmax() in draw.groups for draw in draws)
    sums = [draw.weights @ draw.states[:, 0] for draw in draws]
    assert np.mean(sums) == pytest.approx(weights @ np.arange(300), rel=0.01)


def test_running_text_has_the_state_before_each_word_at_one_over_its_length(
    tiny_model, number, monkeypatch
):
    monkeypatch.setattr(running_text, "_MIN_WORDS", 0)
    monkeypatch.setattr(running_text, "_MIN_WORDS_PER_VALUE", 0)
    lines = ["The cat is here.", "The old dogs near the door are isz"]  # "isz" is no form of "is"
    text = strings.encode_lines(tiny_model, lines, 1000, 0, False)
    result, _ = running_text.find_concept_contexts(
        tiny_model, number, tiny_model.partition(number), text, 0, False
    )
    by_fact = {
        e.fact: (e.context, e.foil, w) for e, w in zip(result.examples, result.weights, strict=True)
    }
    assert len(result) == 2 and by_fact["is"] == ("The cat", "are", pytest.approx(1 / 5))
    assert by_fact["are"] == ("The old dogs near the door", "is", pytest.approx(1 / 9))
    np.testing.assert_allclose(
        result.states, tiny_model.encode([e.context for e in result.examples]), atol=1e-4
    )


def test_a_pair_that_shares_its_first_token_is_compared_whole_with_its_end(tiny_model, number):
    tokenizer, head = tiny_model.tokenizer, tiny_model.head(number)
    spelled = tokenizer.words(tiny.LONG_VERB)
    assert spelled[0][:-1] == spelled[1]  # one word starts with all of the other
    examples = [
        gp.Example(context="The cat", fact="is", foil="are", value=0),
        gp.Example(context="The old cats ", fact=" walkz", foil="walkzs", value=1),
    ]
    result = candidates.tokenize_candidates(
        tiny_model, number, head, datasets.encode_examples(tiny_model, examples, False), False
    )
    assert result.is_single.tolist() == [True, False]
    subspace = gp.Subspace.from_basis(jax.random.normal(jax.random.key(0), (32,)))
    pool = tiny_model.encode(tiny.texts(3, 0) + ["The dog"])
    choices = choose(subspace, result.states, result.words, head, pool, np.full((1, 4), 0.25))

    (prefix,), _ = tokenizer.contexts(["The old cats"])
    texts = [tokenizer.decode([token]) for token in range(len(head.bias))]
    ends = np.array([not (text[0].isalnum() or text[0] == "\ufffd") for text in texts])
    for value, tokens in enumerate(spelled):
        states = tiny_model.states_at(
            [prefix + tokens], [range(len(prefix) - 1, len(prefix + tokens))]
        )
        table = reference.pair_probabilities(subspace, states[:-1], head, pool)
        word = table[np.arange(len(tokens)), :, tokens].prod(0).mean()
        end = scipy.special.softmax(states[-1] @ np.asarray(head.embeddings).T)[ends].sum()
        assert choices.words[0, 1, value] + result.ends[1, value] == pytest.approx(
            np.log(word * end), abs=1e-3
        )


@pytest.fixture
def no_minimum_count(monkeypatch):
    monkeypatch.setattr(running_text, "_MIN_WORDS", 0)
    monkeypatch.setattr(running_text, "_MIN_WORDS_PER_VALUE", 0)


def find_contexts(model, concept, lines):
    text = strings.encode_lines(model, lines, 1000, 0, False)
    result, _ = running_text.find_concept_contexts(
        model, concept, model.partition(concept), text, 0, False
    )
    return sorted((e.context, e.fact) for e in result.examples)


def test_the_last_token_of_a_cut_string_is_a_word_only_if_the_text_says_so(
    tiny_model, number, no_minimum_count, monkeypatch
):
    monkeypatch.setattr(strings, "_MAX_STRING_LENGTH", 3)
    lines = ["The cat isz", "The dog is here", "The kid is"]
    assert find_contexts(tiny_model, number, lines) == [("The dog", "is"), ("The kid", "is")]
    monkeypatch.setattr(strings, "_SAMPLE_LENGTH", 7)  # which ends every sample on its verb
    assert not any(strings.sample_strings(tiny_model, 70, 0.9, 0, False).ended)


def test_a_list_says_where_it_applies(tiny_model, no_minimum_count, tmp_path):
    words = "sg,pl\nis,are\nruns,run\n"
    (tmp_path / "rules.csv").write_text(f'# Markers: is are,\n"# not after: Gate, zzz",\n{words}')
    (tmp_path / "plain.csv").write_text(words)
    ruled, plain = (gp.load_concept(tmp_path / f"{name}.csv") for name in ("rules", "plain"))
    assert (ruled.markers, ruled.not_after) == (("is", "are"), ("Gate", "zzz"))
    lines = ["The old cat in the town runs now.", "The old cat at the gate runs now."]
    assert len(find_contexts(tiny_model, plain, lines)) == 2
    with pytest.warns(gp.Notice, match="Set aside 1 of the text's 2 listed words.*1 after Gate"):
        assert find_contexts(tiny_model, ruled, lines) == [("The old cat in the town", "runs")]

    # In the toy language "cook" follows an adjective, where no verb could; and "run" is no
    # verb after a singular subject.
    (tmp_path / "nouns.csv").write_text(f"# markers: is are\n{words}cooks,cook\n")
    lines = ["The old cook in the town is here.", "The old cat in the town run"]
    with pytest.warns(gp.Notice, match="2 where no marker of their value"):
        result = find_contexts(tiny_model, gp.load_concept(tmp_path / "nouns.csv"), lines)
    assert result == [("The old cook in the town", "is")]


def test_a_string_that_repeats_itself_is_trimmed_and_keeps_its_proportions():
    weights, groups = np.array([1.0] * 19 + [2, 10, 30]), np.array([*range(21), 20])
    result = trim_heavy_strings(
        WeightedContexts(states=np.zeros((22, 1)), weights=weights, groups=groups)
    )
    np.testing.assert_allclose(result.weights, [1] * 20 + [0.25, 0.75])
