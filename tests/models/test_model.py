"""What must hold of every backend."""

import jax
import numpy as np
import pytest

import geoprobe as gp
from geoprobe.models import sampling
from tests import tiny

KEY = jax.random.key(0)


@pytest.fixture(scope="module", params=["flax", "torch"])
def model(request, tmp_path_factory):
    folder = tmp_path_factory.mktemp(request.param)
    if request.param == "torch":
        return gp.load_model(tiny.save_random(folder, "Phi"))
    tiny.gpt2(len(tiny.save_tokenizer(folder)), initializer_range=0.3).save_pretrained(folder)
    return gp.load_model(folder)


def of_length(tokens):
    return "The" + " cat" * (tokens - 1)


@pytest.mark.parametrize("batch_size", [None, 1, 3])
def test_a_text_has_the_same_state_alone_and_among_longer_ones(model, batch_size):
    texts = [of_length(90), "The dog", of_length(5), "The dog"]
    alone = np.concatenate([model.encode([text]) for text in texts])
    np.testing.assert_allclose(model.encode(texts, batch_size=batch_size), alone, atol=1e-4)


def test_stray_spaces_and_a_written_bos_change_nothing(model):
    sequences, _ = model.tokenizer.contexts(["The cat", "The cat ", f"{tiny.EOS}The cat"])
    assert sequences[0] == sequences[1] == sequences[2] and sequences[0].count(0) == 1
    assert model.tokenizer.words([" walks"]) == model.tokenizer.words(["walks"])


def test_a_context_beyond_the_window_keeps_its_end(model):
    with pytest.warns(gp.Notice, match="1 of 2 texts are too long"):
        states = model.encode(["The dog" + " cat" * 200 + " is", " cat" * 94 + " is"])
    np.testing.assert_allclose(states[0], states[1], atol=1e-5)


def test_generation_stops_at_the_window_and_says_so(model):
    with pytest.warns(gp.Notice, match="1 of 2 continuations stopped early"):
        long, short = model.generate(KEY, [of_length(92), "The"], 9, 0.01)
    assert (len(long.tokens), len(short.tokens)) == (4, 9)


@pytest.mark.parametrize("top_p", [1.0, 0.8])
def test_cached_sampling_equals_uncached(model, top_p):
    prompts = ["", "The old cat near the door", "The dog"]
    samples = model.generate(KEY, prompts, 12, top_p)
    np.testing.assert_allclose([s.states[0] for s in samples], model.encode(prompts), atol=1e-4)

    class Uncached:
        window, output_layer = model.network.window, model.network.output_layer
        logit_cap, cache_bytes = None, 0

        def start(self, sequences, steps):
            rows = [list(sequence) for sequence in sequences]

            def advance(tokens):
                for row, token in zip(rows, tokens, strict=False):
                    row.append(int(token))
                return model.states_at(rows, [[len(row) - 1] for row in rows])

            return advance([]), advance

    sequences, _ = model.tokenizer.contexts(prompts)
    expected = sampling.generate(KEY, Uncached(), sequences, [0], 12, top_p)
    assert [s.tokens for s in samples] == [s.tokens for s in expected]


def test_surprisal_counts_an_end_that_the_first_token_may_not_be(model):
    (sequence,), _ = model.tokenizer.contexts(["The cat"])
    likeliest = np.argsort(model.unembed(model.encode(["The cat"]))[0])[-2:].tolist()
    for sample in sampling.generate(KEY, model.network, [sequence] * 4, likeliest, 5, 0.9):
        logs = jax.nn.log_softmax(model.unembed(sample.states))
        assert sample.tokens[0] not in likeliest
        expected = -logs[np.arange(len(logs)), np.array(sample.tokens)]
        np.testing.assert_allclose(sample.nats, expected, atol=1e-4)


def test_a_token_outside_the_vocabulary_is_an_error(model):
    with pytest.raises(gp.InputError, match="9999 is outside the vocabulary"):
        model.states_at([[0, 9999]], [[1]])


@pytest.mark.parametrize("top_p", [1.0, 0.9, 0.5, 0.01])
def test_draws_follow_the_sorted_nucleus(top_p):
    probabilities = np.zeros(700)
    probabilities[[699, 3, 256, 255, 400]] = 0.4, 0.3, 0.15, 0.1, 0.05
    order = np.argsort(-probabilities)
    before = np.cumsum(probabilities[order]) - probabilities[order]
    expected = np.zeros(700)
    expected[order] = probabilities[order] * (before < top_p)
    logits = np.tile(np.log(probabilities + 1e-300), (5000, 1)).astype("f4")
    counts = np.bincount(
        jax.jit(sampling.draw, static_argnums=2)(jax.random.split(KEY, 5000), logits, top_p)[0],
        minlength=700,
    )
    assert not counts[expected == 0].any()
    np.testing.assert_allclose(counts / 5000, expected / expected.sum(), atol=0.02)


def test_strings_end_at_eos_but_never_start_with_it(tiny_model):
    texts = tiny_model.sample(KEY, 20, max_tokens=30, top_p=0.9)
    assert all(text.startswith("The ") and text.count(".") == 1 for text in texts)
    assert all(sample.tokens for sample in tiny_model.generate(KEY, texts, 5, 1.0))


def test_a_head_that_is_not_affine_is_refused(tmp_path, number):
    model = gp.load_model(tiny.save_random(tmp_path, "Gemma2", final_logit_softcapping=2.0))
    with pytest.raises(gp.InputError, match="not an affine map"):
        model.head(number)


def test_a_concept_with_no_word_in_the_vocabulary(tiny_model):
    with pytest.raises(gp.InputError, match="single tokens in this model's vocabulary"):
        tiny_model.head(gp.load_concept("grammatical-gender"))
