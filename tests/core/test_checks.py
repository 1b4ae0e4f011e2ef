"""Every entry point on arrays, against every kind of bad or unusual input."""

import itertools

import chex
import jax
import jax.numpy as jnp
import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

import geoprobe as gp
from tests import reference

SUBSPACE, STATES, HEAD, WEIGHTS = reference.problem(0, n=20)
LABELS, KEY = np.arange(20) % 2, jax.random.key(0)

FINDERS = {
    "rlace": lambda s, h=None, **o: gp.fit_rlace(KEY, s, LABELS, **o),
    "leace": lambda s, h=None, **o: gp.fit_leace(s, LABELS, **o),
    "inlp": lambda s, h=None, **o: gp.fit_inlp(s, LABELS, **o),
    "mean": lambda s, h=None, **o: gp.fit_mean_difference(s, LABELS, **o),
    "unembedding": lambda s, h=HEAD, **o: gp.fit_unembedding(s, h, **o),
    "causal": lambda s, h=HEAD, **o: gp.fit_causal(KEY, s, h, steps=5, **o),
}
WITH_HEAD = {
    "evaluate": lambda s, **o: gp.evaluate(SUBSPACE, s, HEAD, **o),
    "spillover": lambda s, **o: gp.spillover(SUBSPACE, s, HEAD, **o),
    "pool": lambda s, weights=None: gp.intervene(SUBSPACE, STATES, HEAD, s, pool_weights=weights),
    "word_information": lambda s, **o: gp.word_information(s, HEAD, **o),
    "correlational": lambda s, **o: gp.correlational_erasure(SUBSPACE, s, HEAD, **o),
}
WEIGHTED = FINDERS | WITH_HEAD
ALL = WEIGHTED | {
    "intervene": lambda s: gp.intervene(SUBSPACE, s, HEAD, STATES),
    "condition": lambda s: gp.condition(s, HEAD, 0),
    "erase": SUBSPACE.erase,
}


@pytest.mark.parametrize("name", ALL)
@pytest.mark.parametrize("bad", [np.nan, np.inf, -1e300])
def test_a_bad_row_is_named(name, bad):
    states = STATES.astype(float)
    states[7, 2] = bad
    with pytest.raises(gp.InputError, match="row 7"):
        ALL[name](states)


@pytest.mark.parametrize("name", WEIGHTED)
@pytest.mark.parametrize(
    ("weights", "cause"),
    [(-WEIGHTS, "negative"), (0 * WEIGHTS, "all zero"), (WEIGHTS[:3], "shape")],
)
def test_bad_weights(name, weights, cause):
    with pytest.raises(gp.InputError, match=cause):
        WEIGHTED[name](STATES, weights=weights)


@pytest.mark.parametrize("name", ALL)
def test_any_array_type_gives_the_float32_result(name):
    def result(states):
        found = ALL[name](states)
        return found.subspace if isinstance(found, gp.Fit) else found

    states = np.round(STATES * 8) / 8  # exact in bfloat16
    tensor = torch.tensor(states, requires_grad=True)
    forms = [states.tolist(), states.astype("f8"), states.astype("f2"), np.asfortranarray(states)]
    forms += [tensor, list(tensor), tensor.bfloat16(), jnp.asarray(states, jnp.bfloat16)]
    for form in forms:
        found = jax.tree.map(np.float32, result(form))  # erasure keeps the type, and so rounds
        chex.assert_trees_all_close(found, result(states), atol=1e-5, rtol=(name == "erase") / 200)


@pytest.mark.parametrize("name", ALL)
def test_64_bit_mode_changes_nothing(name):
    def result():
        found = ALL[name](STATES)
        return jax.device_get(found.subspace if isinstance(found, gp.Fit) else found)

    with jax.enable_x64(True):
        found = result()
    chex.assert_trees_all_close(found, result(), atol=1e-5)


@pytest.mark.parametrize("name", ALL)
@settings(max_examples=10)
@given(row=st.integers(0, 19), power=st.integers(0, 13))
def test_one_large_state_gives_finite_results_or_is_named(name, row, power):
    states = STATES.copy()
    states[row] *= 10.0**power
    try:
        found = ALL[name](states)
    except gp.InputError as error:
        assert power > 3 and (f"row {row}" in str(error) or name in FINDERS)
        return
    chex.assert_tree_all_finite(found.subspace if isinstance(found, gp.Fit) else found)
    if name == "evaluate":
        expected = reference.scores(SUBSPACE, states, HEAD, np.ones(20), "exclude")
        reference.assert_scores(found, expected, 2e-3)


def test_under_jit_what_would_be_refused_is_nan():
    scores = jax.jit(lambda states: gp.evaluate(SUBSPACE, states, HEAD))
    for factor in (1e10, np.nan):
        states = STATES * np.where(np.arange(20) == 3, factor, 1)[:, None]
        assert np.isnan(jax.tree.leaves(scores(states))).all()


@jax.jit
def _indexed(tokens, value):
    done = gp.intervene(SUBSPACE, STATES, HEAD, STATES, tokens=tokens)
    return done, gp.condition(STATES, HEAD, value, tokens=tokens)


@given(tokens=st.lists(st.integers(-20, 20), min_size=3, max_size=3), value=st.integers(-2, 3))
def test_under_jit_an_index_out_of_range_gives_nan(tokens, value):
    done, conditioned = _indexed(np.array(tokens), value)
    outside = np.array([not 0 <= token < 9 for token in tokens])[None]
    assert (np.isnan(done) == outside).all()
    assert (np.isnan(conditioned) == outside | (value not in (0, 1))).all()


ODD = [None, "text", -1, 0.5, [], {}, [[1.0], []], object(), gp.Fit(subspace=SUBSPACE), KEY]
ODD += [np.ones((2, 2, 2)), torch.eye(5).to_sparse(), 1j * STATES[0], [None] * 20]
CALLS = {
    gp.evaluate: (SUBSPACE, STATES, HEAD),
    gp.spillover: (SUBSPACE, STATES, HEAD),
    gp.correlational_erasure: (SUBSPACE, STATES, HEAD),
    gp.intervene: (SUBSPACE, STATES, HEAD, STATES),
    gp.condition: (STATES, HEAD, 0),
    gp.word_information: (STATES, HEAD),
    gp.fit_causal: (KEY, STATES, HEAD),
    gp.fit_rlace: (KEY, STATES, LABELS),
    gp.fit_unembedding: (STATES, HEAD),
    gp.Head.from_arrays: (np.eye(3), [0, 1, -1]),
    gp.Subspace.from_basis: ([1, 2],),
    gp.save_subspace: ("saved.safetensors", SUBSPACE),
    SUBSPACE.erase: (STATES,),
    **dict.fromkeys([gp.fit_leace, gp.fit_inlp, gp.fit_mean_difference], (STATES, LABELS)),
    **dict.fromkeys([gp.load_run, gp.load_trace, gp.load_subspace, gp.load_concept], ("",)),
    **dict.fromkeys([gp.load_task, gp.read_examples, gp.probe, gp.compare], ("",)),
    **dict.fromkeys([gp.trace, gp.attach], ("", SUBSPACE)),
    gp.steer: ("", "", "", ""),
}


@pytest.mark.quick
@pytest.mark.parametrize("function", CALLS, ids=lambda function: function.__name__)
def test_an_argument_of_any_wrong_kind_is_an_input_error(function, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for (place, valid), odd in itertools.product(enumerate(CALLS[function]), ODD):
        if odd is not valid and not (isinstance(odd, str) and function is gp.save_subspace):
            with pytest.raises(gp.InputError):
                function(*CALLS[function][:place], odd, *CALLS[function][place + 1 :])


@pytest.mark.parametrize("name", [*WITH_HEAD, "unembedding", "causal", "intervene", "erase"])
def test_states_of_another_width(name):
    with pytest.raises(gp.InputError, match="width 4.*same model"):
        ALL[name](STATES[:, :4])


@pytest.mark.parametrize("name", FINDERS)
@pytest.mark.parametrize("kind", ["identical rows", "duplicated column", "few states"])
def test_degenerate_states_give_a_projection_or_a_cause(name, kind):
    _, states, head, _ = reference.problem(1, n=20, d=64)
    if kind == "identical rows":
        states = np.tile(states[:1], (20, 1))
    elif kind == "duplicated column":
        states[:, 1] = states[:, 0]
    if kind == "identical rows" and name not in ("causal", "unembedding"):
        with pytest.raises(gp.InputError, match="identical"):
            FINDERS[name](states)
    else:
        subspace = FINDERS[name](states, head).subspace
        chex.assert_tree_all_finite((subspace, gp.evaluate(subspace, states, head)))


@pytest.mark.parametrize(
    ("call", "cause"),
    [
        (lambda: gp.fit_leace(STATES, np.zeros(20)), "one class only"),
        (lambda: gp.fit_leace(STATES, LABELS, weights=LABELS), "one class only"),
        (lambda: gp.fit_leace(STATES, LABELS[:5]), "one for each of 20"),
        (lambda: gp.fit_leace(STATES, np.ones((20, 2))), "not one-hot in row 0"),
        (lambda: gp.fit_leace(STATES, np.where(LABELS, np.nan, 1)), "NaN in row 1"),
        (lambda: gp.fit_leace(STATES, ["sg", "pl", np.nan, "sg"] * 5), "NaN in row 2"),
        (lambda: gp.read_examples("a.tsv", "verbal-number"), "load_concept"),
        (lambda: gp.fit_leace(STATES, WEIGHTS), "fractions"),
        (lambda: gp.fit_rlace(KEY, STATES, LABELS, rank=6), "rank 6 is above"),
        (lambda: gp.fit_inlp(STATES, LABELS, rank=0), "at least 1"),
        (lambda: gp.fit_causal(KEY, STATES, HEAD, rank=6), "rank 6 is above"),
        (lambda: gp.fit_causal(0, STATES, HEAD), "jax.random.key"),
        (lambda: gp.fit_causal(KEY, STATES, HEAD, spillover_weight=-1), "0 or more"),
        (lambda: gp.intervene(SUBSPACE, STATES, HEAD, STATES[:0]), "pool is empty"),
        (lambda: gp.intervene(SUBSPACE, STATES, HEAD, STATES, tokens=[9]), "id 9 is outside"),
        (lambda: gp.condition(STATES, HEAD, 0, tokens=[-1]), "id -1 is outside"),
        (lambda: gp.condition(STATES, HEAD, 2), "no value 2"),
        (lambda: gp.evaluate(SUBSPACE, STATES, HEAD, na="drop"), "'exclude' or 'value'"),
        (lambda: gp.evaluate(SUBSPACE.read, STATES, HEAD), "from_basis"),
        (lambda: gp.evaluate(SUBSPACE, [[1, 2], [3]], HEAD), "different lengths"),
        (lambda: gp.evaluate(jax.tree.map(lambda a: 2 * a, SUBSPACE), STATES, HEAD), "identity"),
        (lambda: gp.Head.from_arrays(np.eye(3), [-1, -1, -1]), "No token has a concept value"),
        (lambda: gp.Head.from_arrays(np.eye(3), [0, 0, -1]), "No token has value 1"),
        (lambda: gp.Head.from_arrays(np.eye(3), [0, 1]), "one a token"),
        (lambda: gp.Subspace.from_basis(np.zeros(3)), "zero or linearly dependent"),
        (lambda: gp.Subspace.from_basis(np.ones((1, 3))), "transpose"),
    ],
)
def test_errors_name_the_cause(call, cause):
    with pytest.raises(gp.InputError, match=cause):
        call()


@pytest.mark.parametrize("fit", [gp.fit_leace, gp.fit_inlp, gp.fit_mean_difference, gp.fit_rlace])
def test_every_spelling_of_the_labels_gives_the_same_fit(fit):
    start = (KEY, STATES) if fit is gp.fit_rlace else (STATES,)
    names = np.array(["one", "several"])[LABELS]
    for labels in (names, names.tolist(), LABELS == 1, np.eye(2)[LABELS], 9 + LABELS):
        chex.assert_trees_all_equal(fit(*start, labels).subspace, fit(*start, LABELS).subspace)
