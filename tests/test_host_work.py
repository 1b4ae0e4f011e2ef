"""Between encoding and the scores, NumPy and SciPy compute on no array of the model's width."""

import itertools

import jax.numpy as jnp
import numpy as np
import pytest
import scipy.linalg
import transformers

import geoprobe as gp
from tests import hooked, tiny
from tests.host_work import record_host_work

pytestmark = pytest.mark.filterwarnings("ignore::geoprobe.Notice")

WIDTH = 44
"""No other axis in these studies has this size."""


@pytest.fixture(scope="module")
def wide_model(tiny_folder, tmp_path_factory):
    """The trained model with zeros after every 8 coordinates, so that studies find effects."""
    directory = tmp_path_factory.mktemp("wide")
    model = tiny.gpt2(len(tiny.save_tokenizer(directory)), n_embd=WIDTH)
    trained = transformers.AutoModelForCausalLM.from_pretrained(tiny_folder).state_dict()
    for name, tensor in model.state_dict().items():
        indices = [
            np.arange(old) // 8 * 11 + np.arange(old) % 8 if old != new else np.arange(old)
            for old, new in zip(trained[name].shape, tensor.shape, strict=True)
        ]
        tensor.zero_().numpy()[np.ix_(*indices)] = trained[name].numpy()
    model.save_pretrained(directory)
    return gp.load_model(directory)


def run_probe(model, inputs):
    return gp.probe(
        model, gp.load_concept(inputs / "number.tsv"), inputs / "examples.tsv", cache=False
    )


def run_trace(model, inputs):
    return gp.trace(model, gp.load_task(hooked.NUMBER), cache=False)


def run_circuit(model, inputs):
    return gp.circuit(model, gp.load_task(hooked.NUMBER), cache=False)


def run_erase(model, inputs):
    return gp.erase(
        model, gp.load_task(hooked.NUMBER), ordinary_text=tiny.texts(60, 3), steps=4, cache=False
    )


def run_contrast(model, inputs):
    rows = [
        {"prompt": context, "one": f"{one} here.", "many": f"{many} here."}
        for (context, *_), (one, many) in zip(tiny.sentences(30, 4), itertools.cycle(tiny.VERBS))
    ]
    return gp.contrast(model, rows, cache=False)


def run_detect(model, inputs):
    singular_verbs = {singular for singular, _ in tiny.VERBS}
    labels = {context: fact in singular_verbs for context, fact, *_ in tiny.sentences(150, 5)}
    question = {"question": "{text}", "answers": {True: "is", False: "are"}}
    return gp.detect(model, {"text": list(labels), "label": list(labels.values())}, **question)


@pytest.mark.parametrize(
    "run_study", [run_detect, run_trace, run_probe, run_circuit, run_erase, run_contrast]
)
def test_a_study_computes_on_no_activation_on_the_host(wide_model, inputs, run_study):
    with record_host_work(WIDTH) as operations:
        run_study(wide_model, inputs)
    assert not operations, "\n".join(sorted(operations))


@pytest.mark.quick
def test_the_guard_reports_computation_and_not_data_movement():
    states = jnp.ones((3, WIDTH))
    with record_host_work(WIDTH) as operations:
        np.concatenate([np.asarray(states)[:2], np.asarray(states)]).astype(float).tobytes()
        np.asarray(states)[:, :5].sum()
        assert not operations
        np.vstack([np.asarray(states)[1:]]) @ np.ones(WIDTH)
        np.einsum("nd->n", states)
        scipy.linalg.svd(np.eye(WIDTH))
    assert {operation.split()[1] for operation in operations} >= {"matmul", "einsum", "svd"}
