import jax
import numpy as np
import pytest

import geoprobe as gp
from geoprobe.interventions.steering import MODES, count_concept_words
from tests import tiny

pytestmark = pytest.mark.filterwarnings("ignore::geoprobe.Notice")
PROMPTS = ["The old cat near the door"] * 20


@pytest.mark.parametrize("mode", MODES)
def test_do_overrides_the_subjects_number_at_a_cost(tiny_model, tiny_run, mode):
    baseline, steered = (
        count_concept_words(
            gp.steer(tiny_model, tiny_run, value, PROMPTS, mode=mode, max_tokens=1),
            tiny_run.concept,
            "pl",
        )
        for value in (None, "pl")
    )
    assert baseline.words == 20 and baseline.hits == 0
    assert steered.hits >= 18 and steered.nats > baseline.nats + 1


def test_marks_and_cost_and_one_prompt_through_encoding_and_steering(tiny_model, tiny_run):
    (text,) = gp.steer(tiny_model, tiny_run, "pl", PROMPTS[0] + " ", max_tokens=1)
    ((word, value),) = text.words
    assert (text.text, text.marked, value) == (f" {word}", f" [{word}:pl]", "pl")
    logits = tiny_model.encode(PROMPTS[:1])[0] @ np.asarray(tiny_model.network.output_layer[0]).T
    ((token,),) = tiny_model.tokenizer.words([word])
    assert text.nats == pytest.approx(np.logaddexp.reduce(logits) - logits[token], abs=1e-3)


def test_a_run_refuses_another_model(tiny_run, tmp_path):
    tiny.gpt2(len(tiny.save_tokenizer(tmp_path))).save_pretrained(tmp_path)
    with pytest.raises(gp.InputError, match="was fitted on"):
        gp.steer(gp.load_model(tmp_path), tiny_run, "pl", PROMPTS)


def test_erasing_samples_from_the_erased_state(tiny_model, tiny_run):
    erased = tiny_run.methods["causal"].subspace.erase(tiny_model.encode(PROMPTS[0]))
    probabilities = np.asarray(jax.nn.softmax(tiny_model.unembed(erased)))[0]
    expected = probabilities[np.asarray(tiny_model.head(tiny_run.concept).values) == 1].sum()
    options = {"erase": True, "mode": "all-words", "max_tokens": 1, "top_p": 1.0}
    texts = gp.steer(tiny_model, tiny_run, None, PROMPTS * 20, **options)
    assert 0.2 < expected < 0.8
    assert count_concept_words(texts, tiny_run.concept, "pl").hits / 400 == pytest.approx(
        expected, abs=0.08
    )
    with pytest.raises(gp.InputError, match="either erased or set"):
        gp.steer(tiny_model, tiny_run, "pl", PROMPTS, erase=True)


def test_it_says_when_no_concept_word_came_up(tiny_model, tiny_run):
    with pytest.warns(gp.Notice, match="No word of number came up.*nothing to change"):
        gp.steer(tiny_model, tiny_run, "pl", ["The old cat near the"] * 20, max_tokens=1)
