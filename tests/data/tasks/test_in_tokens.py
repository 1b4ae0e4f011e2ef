"""Open answers, sets and token ids in a model's tokens."""

import numpy as np
import pytest
import scipy.special

import geoprobe as gp
from geoprobe.scores.interchange import margins
from geoprobe.studies.common.pairs.contexts import build_paired_contexts, get_concept_words
from geoprobe.studies.common.text.formatting import format_task

pytestmark = pytest.mark.filterwarnings("ignore::geoprobe.Notice")
SENTENCES = [
    ("The | old cat || near the door", "The | tall dogs || near the door"),
    ("The | kind birds || by the river", "The | calm kid || by the river"),
]


def task_of(answers, suffix=""):
    keys = ("base", "source", f"base_answer{suffix}", f"source_answer{suffix}")
    rows = zip(SENTENCES, answers, strict=True)
    return gp.load_task([dict(zip(keys, (*texts, *pair), strict=True)) for texts, pair in rows])


def contexts_of(model, task):
    return build_paired_contexts(model, task, get_concept_words(model, task), [])


def token(model, word):
    return model.tokenizer.words([word])[0][0]


@pytest.mark.parametrize("ids", [False, True])
def test_the_odds_of_sets_add_up_their_words(tiny_model, ids):
    answers = [(["is", "was", "has"], ["are", "were"]), (["run"], ["runs", "sings"])]
    tokens = [[[token(tiny_model, word) for word in words] for words in pair] for pair in answers]
    task = task_of(tokens, "_idx") if ids else task_of(answers)
    side = contexts_of(tiny_model, format_task(tiny_model, task, False, None))
    unchanged = side.remainder.unchanged
    logits = np.asarray(side.remainder.unembed(unchanged.final[side.pairs.bases]))
    wanted = [
        scipy.special.logsumexp(row[source_ids]) - scipy.special.logsumexp(row[base_ids])
        for row, (base_ids, source_ids) in zip(logits, tokens, strict=True)
    ]
    found = margins(unchanged.words[side.pairs.bases], side.pairs)
    np.testing.assert_allclose(found, wanted, atol=1e-4)
    assert side.first_tokens.tolist() == [other for _, other in tokens]
    assert not side.has_concept and not side.concept.any()


def test_open_answers_that_start_alike_are_one_value(tiny_model):
    task = task_of([("walkzs", "are"), ("walkz", "has")])
    side, words = contexts_of(tiny_model, task), get_concept_words(tiny_model, task)
    assert set(words) == {(token(tiny_model, word),) for word in ("walkz", "are", "has")}
    wanted = [words[token(tiny_model, word),] for word in ("walkzs", "walkz", "are", "has")]
    assert side.values.tolist() == wanted
    assert side.has_concept and side.concept.tolist() == np.eye(3, 5, 2, dtype=bool).tolist()


def test_a_region_runs_from_its_start_to_its_position(tiny_model):
    task = task_of([("is", "are"), ("are", "is")])
    side, base = contexts_of(tiny_model, task), task.pairs[0].base
    (tokens,), _ = tiny_model.tokenizer.contexts([base.text])
    bounds = zip(side.starts[0], side.positions[0] + 1, strict=True)
    assert tuple(tiny_model.tokenizer.decode(tokens[a:b]) for a, b in bounds) == base.spans
    assert side.starts[0, 2] == -1


def test_token_ids_read_as_their_text(tiny_model):
    one, many = token(tiny_model, "is"), token(tiny_model, "are")
    with pytest.warns(gp.Notice, match=f"token {one} is ' is'"):
        task = format_task(tiny_model, task_of([(one, many), (many, one)], "_idx"), False, False)
    assert task.values == ("is", "are") and list(map(str, task.pairs[0].answers)) == [" is", " are"]
    assert get_concept_words(tiny_model, task) == {(one,): 0, (many,): 1}
    with pytest.raises(gp.InputError, match="no word with the token id 99999"):
        format_task(tiny_model, task_of([(one, 99999), (many, one)], "_idx"), False, None)
