"""A real model that runs through torch."""

import numpy as np
import pytest
import torch

import geoprobe as gp

pytestmark = pytest.mark.filterwarnings("ignore::geoprobe.Notice")


def logits_of(head, states):
    return states @ np.asarray(head.embeddings).T + np.asarray(head.bias)


@pytest.mark.slow
def test_a_masked_model_sees_the_whole_sentence_and_asks_for_examples():
    model, concept = (
        gp.load_model("FacebookAI/xlm-roberta-base"),
        gp.load_concept("grammatical-gender"),
    )
    assert model.masked and model.tokenizer.window == 512
    states = model.encode(["La langue", "Le"], suffixes=[" est belle.", " livre."])
    ids = model.tokenizer._tokenizer("La langue <mask> est belle.")["input_ids"]
    with torch.no_grad():
        expected = model.network._model(torch.tensor([ids])).logits[0, 3]
    np.testing.assert_allclose(logits_of(model.head(concept), states)[0], expected, atol=2e-3)
    with pytest.raises(gp.InputError, match="--examples"):
        gp.probe(model, concept)

    with pytest.warns(gp.Notice, match="too long"):
        (sequence,), (position,) = model.tokenizer.contexts(["le " * 600 + "chat"], [" et" * 600])
    assert len(sequence) == 512 and sequence[position] == model.tokenizer._tokenizer.mask_token_id
