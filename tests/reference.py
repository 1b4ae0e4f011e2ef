"""The definitions as float64 sums over the whole joint table, sharing no code with geoprobe."""

import numpy as np
import scipy.special

import geoprobe as gp


def problem(seed, n=12, d=5, words=9, values=2, rank=1, scale=1.0, oblique=False):
    """A random subspace, states, head and weights. Some words are n/a."""
    random = np.random.default_rng(seed)
    labels = random.permutation(np.arange(words) % (values + 1) - 1)
    embeddings = scale * random.normal(size=(words, d))
    head = gp.Head.from_arrays(embeddings, labels, random.normal(size=words))
    write = np.linalg.qr(random.normal(size=(d, rank)))[0]
    tilt = oblique * random.normal(size=(d, rank)) / 2
    read = write + tilt - write @ write.T @ tilt
    arrays = read, write, random.normal(size=d), random.normal(size=(n, d)), random.random(n) + 0.1
    *factors, states, weights = (array.astype(np.float32) for array in arrays)
    return gp.Subspace(*factors), states, head, weights


def pair_probabilities(subspace, states, head, pool, keep=slice(None)):
    """p(x | h⊥_i + h∥_j), of shape (n, m, words)."""
    read, write, embeddings, bias, states, pool = (
        np.asarray(array, float)
        for array in (subspace.read, subspace.write, head.embeddings, head.bias, states, pool)
    )
    mixed = (states - states @ read @ write.T)[:, None] + (pool @ read @ write.T)[None]
    return scipy.special.softmax((mixed @ embeddings.T + bias)[..., keep], axis=-1)


def information(joint):
    """I(A; B) in bits of a table p(a, b), which need not sum to 1; weighted by its mass."""
    mass = joint.sum()
    if mass < 1e-150:
        return 0.0
    entropies = [scipy.special.entr(t / mass).sum() for t in (joint.sum(0), joint.sum(1), joint)]
    return mass * (entropies[0] + entropies[1] - entropies[2]) / np.log(2)


def scores(subspace, states, head, weights, na):
    values = np.asarray(head.values)
    keep = values >= 0 if na == "exclude" else np.ones(len(values), bool)
    w, values = np.asarray(weights, float) / np.sum(weights, dtype=float), values[keep]
    return scores_of_table(pair_probabilities(subspace, states, head, states, keep), values, w)


def scores_of_table(words, values, w):
    """From p(x | h⊥_i + h∥_j), each word's value, and the contexts' weights."""
    joint = w[:, None, None] * w[None, :, None] * words
    both, rest, part = joint.reshape(-1, len(values)), joint.sum(1), joint.sum(0)
    member = values[:, None] == np.unique(values)

    def concept(table):
        return information(table @ member)

    def word(table):
        return sum(information(table[:, column]) for column in member.T)

    return {
        "total": concept(w[:, None] * np.einsum("iix->ix", words)),
        "counterfactual_total": concept(both),
        "erasure": concept(rest),
        "subspace_info": concept(part),
        "encapsulation": concept(both) - concept(part),
        "reconstructed": concept(part) + concept(rest),
        "word_info": word(both),
        "containment": word(part),
        "stability": word(both) - word(rest),
    }


def spillover(subspace, states, head, weights):
    w, concept = np.asarray(weights, float) / np.sum(weights), np.asarray(head.values) >= 0
    joint = np.einsum("i,j,ijx->jx", w, w, pair_probabilities(subspace, states, head, states))
    return information(np.column_stack([joint[:, ~concept], joint[:, concept].sum(1)]))


def assert_scores(found, expected, atol=1e-3):
    for field, value in expected.items():
        np.testing.assert_allclose(getattr(found, field), value, atol=atol, err_msg=field)


def labelled(seed, n=600, d=24, classes=2):
    """Badly scaled, correlated states whose class means differ, and their labels."""
    random = np.random.default_rng(seed)
    labels = random.integers(classes, size=n)
    mixing = random.normal(size=(d, d)) * np.geomspace(0.2, 5, d)
    states = (random.normal(size=(n, d)) + random.normal(size=(classes, d))[labels]) @ mixing + 20
    return states.astype(np.float32), labels


def projector(vectors):
    basis = np.linalg.qr(np.asarray(vectors, float).reshape(len(vectors), -1))[0]
    return basis @ basis.T
