"""A mixture of experts against running all of them, and a recurrence at ten times the tokens."""

import tempfile
from collections.abc import Iterator
from typing import Any

import jax
import numpy as np

import geoprobe as gp
from benchmarks.timing import Time, compare, measure
from geoprobe.models.model import Batch, Model

_TOKENS, _EXPERTS, _ACTIVE = 2000, 32, 2
_SIZES = {"hidden_size": 512, "num_hidden_layers": 1, "num_attention_heads": 8}


def _random_model(folder: str, kind: str, **options: Any) -> Model:
    """One random layer of a family, with a tokenizer that knows one word."""
    import tokenizers
    import transformers

    core = tokenizers.Tokenizer(tokenizers.models.WordLevel({"the": 0}, "the"))
    transformers.PreTrainedTokenizerFast(tokenizer_object=core).save_pretrained(folder)
    config = getattr(transformers, f"{kind}Config")(vocab_size=1000, **_SIZES, **options)
    transformers.AutoModelForCausalLM.from_config(config).save_pretrained(folder)
    return gp.load_model(folder)


def _layer_time(model: Model, rows: int, length: int) -> Time:
    tokens = np.random.default_rng(0).integers(1000, size=(rows, length))
    mask, place = np.ones(tokens.shape, bool), gp.Place(0)
    batch = Batch(tokens, mask, np.full(rows, length - 1), mask)
    return measure(lambda: gp.forward(model, batch, read=place, logits=None)[place], 4)


def run(_workload: Any) -> Iterator[dict[str, Any]]:
    """Both models are random, and have one layer of width 512."""
    with tempfile.TemporaryDirectory() as folder:
        experts = {"num_local_experts": _EXPERTS, "num_experts_per_tok": _ACTIVE}
        model = _random_model(folder, "Mixtral", intermediate_size=1024, **experts)
        ours = _layer_time(model, 20, _TOKENS // 20)
    gate, up, down = (np.ones(shape, "f4") for shape in ((512, 1024), (512, 1024), (1024, 512)))
    one_expert = jax.jit(lambda x, gate, up, down: (jax.nn.silu(x @ gate) * (x @ up)) @ down)
    arrays = jax.device_put([np.ones((_TOKENS, 512), "f4"), gate, up, down])
    every = _EXPERTS * measure(lambda: one_expert(*arrays), 6).run
    yield compare(f"a layer with {_ACTIVE} of {_EXPERTS} experts", ours, "all its experts", every)

    with tempfile.TemporaryDirectory() as folder:
        heads = {"linear_num_key_heads": 4, "linear_num_value_heads": 8}
        kinds = ["linear_attention"]
        model = _random_model(
            folder, "Qwen3_5Text", intermediate_size=64, layer_types=kinds, **heads
        )
        short, long = (_layer_time(model, 1, length) for length in (_TOKENS // 10, _TOKENS))
    yield compare(f"a recurrent layer on {_TOKENS:,} tokens", long, "a tenth of them", short.run)
