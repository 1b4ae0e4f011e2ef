"""Batched decoding and the measurements on replies, against unbatched forms."""

import jax
import numpy as np
import pytest

import geoprobe as gp
from geoprobe.core import devices
from geoprobe.core.patch import Edit
from geoprobe.models import sampling
from geoprobe.models.network import PersistentSteering
from geoprobe.models.readouts.replies import Replies
from geoprobe.storage import scratch
from tests import tiny

KEY = jax.random.key(0)
SHIFTS = np.random.default_rng(0).normal(size=(2, 32)).astype("f4")


def test_steps_after_every_row_ended_change_no_sample(tiny_model, monkeypatch):
    network = tiny_model.network
    prompts = tiny_model.tokenizer.prompts(["The cat", "The old dog"])
    eos = [sample.tokens[2] for sample in sampling.generate(KEY, network, prompts, [], 12, 0.9)]
    expected = sampling.generate(KEY, network, prompts, eos, 12, 0.9)
    assert max(len(sample.tokens) for sample in expected) < 8
    monkeypatch.setattr(devices, "memory", lambda: 2**30)  # selects an accelerator's interval
    samples = sampling.generate(KEY, network, prompts, eos, 12, 0.9)
    for sample, reference in zip(samples, expected, strict=True):
        assert sample.tokens == reference.tokens
        np.testing.assert_allclose(sample.nats, reference.nats, atol=1e-4)


def test_each_prompt_can_have_its_own_edit(tiny_model):
    def generate(shift, with_baseline=False):
        steering = PersistentSteering(gp.Place(0), Edit(shift=shift), 1, with_baseline)
        return tiny_model.generate(KEY, ["The cat", "The old dog"], 12, 0.9, steering)

    samples = generate(SHIFTS)
    for row in range(2):
        np.testing.assert_allclose(
            samples[row].states, generate(SHIFTS[row : row + 1])[row].states, atol=1e-4
        )
    with pytest.raises(gp.InputError, match="Steering at .* gave NaN"):
        generate(SHIFTS * np.nan)


def test_replies_in_many_batches_and_on_disk_equal_a_direct_forward_pass(tiny_model, monkeypatch):
    monkeypatch.setattr(scratch, "ROOM_ON_A_CPU", 2**17)
    texts = tiny.texts(200, 3)
    batch = tiny_model.tokenize(texts)
    sequences = [row[mask].tolist() for row, mask in zip(batch.tokens, batch.mask, strict=True)]
    replies = Replies(tiny_model, [s[:2] for s in sequences], [s[2:] for s in sequences], [0])
    is_reply = batch.mask & (np.arange(batch.mask.shape[1]) >= 2)

    def score(shifts):
        edits = {gp.Place(0): lambda h: h + batch.after_opening[..., None] * shifts[:, None]}
        output = gp.forward(tiny_model, batch, edits, gp.Place(0), logits="all")
        logs = jax.nn.log_softmax(output.logits[:, :-1])
        log_probs = jax.numpy.take_along_axis(logs, batch.tokens[:, 1:, None], 2)[..., 0]
        return (log_probs * is_reply[:, 1:]).sum(), (log_probs, output[gp.Place(0)])

    compute = jax.jit(jax.grad(score, has_aux=True))
    gradients, (baseline, states) = jax.device_get(compute(np.zeros((200, 32), "f4")))
    edited = np.asarray(compute(np.tile(SHIFTS[0], (200, 1)))[1][0])
    deltas = replies.compute_log_prob_deltas(0, Edit(shift=SHIFTS[:1]))
    np.testing.assert_allclose(deltas, (edited - baseline)[is_reply[:, 1:]], atol=1e-3)
    np.testing.assert_allclose(replies.compute_gradients([0])[0], gradients, rtol=1e-3, atol=1e-3)
    means = replies.compute_mean_states([0], np.zeros(200, int))[0]
    np.testing.assert_allclose(means, states.mean(1, where=is_reply[..., None]), atol=1e-4)
