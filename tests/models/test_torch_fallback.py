"""The torch fallback against transformers' own plain forward pass, on tiny random checkpoints."""

import functools
import json
import shutil

import jax
import numpy as np
import pytest
import torch
import transformers

import geoprobe as gp
from geoprobe.core.place import Place
from tests import tiny

SIZES = {"hidden_size": 32, "num_hidden_layers": 3, "num_attention_heads": 4}
SIZES |= {"intermediate_size": 48, "bos_token_id": 0, "eos_token_id": 0, "pad_token_id": 1}
GROUPED = {"num_key_value_heads": 2, "head_dim": 8}
XLNET = {"d_head": 8, "d_inner": 48}
LONGROPE = {"rope_type": "longrope", "short_factor": [1.0] * 4, "long_factor": [8.0] * 4}
NOT_IN_FLAX = {"hidden_act": "tanh"}  # sends a model of a Flax family to torch
# The weights keep transformers' small initial sizes, at which a fault is hardest to see.
CAUSAL = {
    "mamba": ("mamba", {}),
    "mpt": ("mpt", {"max_seq_len": 16}),
    "cohere": ("cohere", GROUPED),
    "granite": ("granite", GROUPED | {"logits_scaling": 6.0}),
    "mixtral": ("mixtral", GROUPED | NOT_IN_FLAX),
    "opt": ("opt", {"ffn_dim": 48, "word_embed_proj_dim": 16}),
    "causal xlm": ("xlm", {"causal": True}),
    "causal roberta": ("roberta", {"is_decoder": True}),
    "causal xlnet": ("xlnet", XLNET | {"attn_type": "uni"}),
    "longrope": (
        "phi3",
        NOT_IN_FLAX | {"rope_parameters": LONGROPE, "original_max_position_embeddings": 12},
    ),
}
MASKED = {
    "xlm": ("xlm", {}),
    "flaubert": ("flaubert", {}),
    "bert": ("bert", {}),
    "convbert": ("convbert", {"embedding_size": 32}),
    "fnet": ("fnet", {}),
    "albert": ("albert", {}),
    "esm": ("esm", {}),  # adds its bias outside the output embedding
}
OTHERS = {
    "xlnet": ("xlnet", XLNET),
    "capped": ("nanochat", {"num_key_value_heads": 4, "final_logit_softcapping": 30.0}),
    "one block": ("phi", {"num_hidden_layers": 1}),
}
UNPADDED = {"convbert", "fnet", "causal xlnet"}
UNCACHED = {"causal xlm", "causal roberta", "causal xlnet"}
SEQUENCES = [list(range(start, start + n)) for start, n in [(9, 5), (30, 14), (60, 2), (80, 5)]]
EVERYWHERE = [range(len(sequence)) for sequence in SEQUENCES]


@pytest.fixture(scope="module")
def saved(tmp_path_factory):
    """Gives a checkpoint's folder and the model that it was saved from."""
    tokenizer = tiny.save_tokenizer(tmp_path_factory.mktemp("tokenizer"))
    tokenizer.add_special_tokens({"mask_token": "<mask>"})

    @functools.cache
    def save(name):
        kind, options = (CAUSAL | MASKED | OTHERS)[name]
        torch.manual_seed(0)
        config = transformers.AutoConfig.for_model(
            kind, vocab_size=len(tokenizer), **SIZES | options
        )
        auto = "AutoModelForMaskedLM" if name in MASKED else "AutoModelForCausalLM"
        reference = getattr(transformers, auto).from_config(config).eval().requires_grad_(False)
        for parameter in reference.parameters():
            if parameter.shape == (len(tokenizer),):  # the logits' bias starts at zero
                parameter.normal_(std=0.1)
        folder = tmp_path_factory.mktemp(kind)
        reference.save_pretrained(folder)
        tokenizer.save_pretrained(folder)
        # The tokenizer is GPT-2's, whichever one the family usually has.
        edit_config(folder, tokenizer_class="GPT2Tokenizer")
        return folder, reference

    return save


@pytest.fixture(scope="module")
def opened(saved):
    return functools.cache(lambda name, dtype="float32": gp.load_model(saved(name)[0], dtype=dtype))


def edit_config(folder, **changes):
    path = folder / "config.json"
    path.write_text(json.dumps(json.loads(path.read_text()) | changes))
    return folder


def plain(reference, tokens, **options):
    return reference(input_ids=torch.tensor([tokens]), **options)


def plain_logits(reference, sequences):
    return np.concatenate([plain(reference, tokens).logits[0] for tokens in sequences])


def assert_gives_logits(network, states, expected, share=1e-5):
    embeddings, bias = map(np.asarray, network.output_layer)
    assert embeddings.dtype == bias.dtype == np.float32
    tolerance = share * np.abs(expected).max()
    np.testing.assert_allclose(states @ embeddings.T + bias, expected, rtol=0, atol=tolerance)


def assert_steps_are_plain(network, reference, prompts, steps, share=1e-5):
    rows = [list(prompt) for prompt in prompts]
    states, advance = network.start(prompts, steps)
    for step in range(steps + 1):
        live = [index for index, row in enumerate(rows) if len(row) <= network.window]
        expected = np.stack([plain(reference, rows[index]).logits[0, -1] for index in live])
        assert_gives_logits(network, states[live], expected, share)
        if step < steps:
            tokens = 100 + 7 * step + np.arange(len(rows))
            rows = [[*row, int(token)] for row, token in zip(rows, tokens, strict=True)]
            states = advance(tokens)


@pytest.mark.parametrize("name", CAUSAL | MASKED)
def test_a_batch_of_unequal_lengths_gives_the_plain_logits(name, saved, opened):
    model = opened(name)
    network = model.network
    assert (model.masked, network.pads) == (name in MASKED, name not in UNPADDED)
    expected = plain_logits(saved(name)[1], SEQUENCES)
    for batch_size in (None, 2):
        assert_gives_logits(network, network.states(SEQUENCES, EVERYWHERE, batch_size), expected)


@pytest.mark.parametrize("name", CAUSAL)
def test_steps_give_the_plain_logits(name, saved, opened):
    network = opened(name).network
    assert network.caches == (name not in UNCACHED)
    # The longest prompt outgrows MPT's window and LongRoPE's original one.
    prompts = [SEQUENCES[1][:11], SEQUENCES[2], SEQUENCES[0]]
    assert_steps_are_plain(network, saved(name)[1], prompts, 7)


@pytest.mark.parametrize("name", ["mamba", "granite", "mixtral", "causal xlm", "xlm", "convbert"])
def test_bfloat16_comes_to_the_same_decisions(name, saved, opened):
    network, exact = opened(name, "bfloat16").network, opened(name).network
    for decision in ("masked", "pads", "caches", "layers"):
        assert getattr(network, decision) == getattr(exact, decision)
    np.testing.assert_allclose(network.output_layer[0], exact.output_layer[0], rtol=2**-8)
    states = network.states(SEQUENCES, EVERYWHERE, None)
    assert_gives_logits(network, states, plain_logits(saved(name)[1], SEQUENCES), 0.05)
    if not network.masked:
        assert_steps_are_plain(network, saved(name)[1], SEQUENCES, 2, 0.05)


def test_a_model_that_cannot_run_in_bfloat16_says_so(opened):
    with pytest.raises(gp.InputError, match="does not run in bfloat16.*try float32"):
        opened("fnet", "bfloat16")


@pytest.mark.parametrize("architectures", [None, ["BertLMHeadModel"], ["BertModel"]])
def test_a_bert_is_masked_whatever_its_architectures(architectures, saved, tmp_path):
    folder, reference = saved("bert")
    copy = shutil.copytree(folder, tmp_path / "copy")
    model = gp.load_model(edit_config(copy, architectures=architectures))
    assert model.masked
    (tokens,), (position,) = model.tokenizer.contexts(["The cat"], [" here."])
    expected = plain_logits(reference, [tokens])[[position]]
    assert_gives_logits(model.network, model.encode(["The cat"], suffixes=[" here."]), expected)


def test_a_model_that_is_neither_causal_nor_masked_is_refused(opened):
    with pytest.raises(gp.InputError, match="neither causal .* nor a masked model"):
        opened("xlnet")


def test_a_window_of_minus_one_is_no_limit(saved, opened):
    model, texts = opened("causal xlnet"), ["The cat", "The old dogs near the door"]
    sequences = [[0, *tokens] for tokens in model.tokenizer.plain(texts)]
    expected = np.stack([plain_logits(saved("causal xlnet")[1], [row])[-1] for row in sequences])
    assert_gives_logits(model.network, model.encode(texts), expected)


def test_mpt_keeps_to_its_window(opened):
    model = opened("mpt")
    assert model.network.window == 16
    with pytest.warns(gp.Notice, match="too long"):
        states = model.encode(["The dog" + " cat" * 30, " cat" * 15])
    np.testing.assert_allclose(states[0], states[1], atol=1e-5)
    with pytest.warns(gp.Notice, match="1 of 2 continuations stopped early"):
        long, short = model.generate(jax.random.key(0), [" cat" * 13, "The"], 6, 1.0)
    assert (len(long.tokens), len(short.tokens)) == (3, 6)


@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
def test_a_cap_is_refused_though_the_logits_are_far_below_it(dtype, opened):
    with pytest.raises(gp.InputError, match="not an affine map"):
        opened("capped", dtype)


@pytest.mark.parametrize("name", ["lm_head.weight", "model.layers.1.mlp.up_proj.weight"])
def test_nan_weights_are_blamed(name, saved, tmp_path):
    folder, reference = saved("granite")
    weights = {key: value.clone() for key, value in reference.state_dict().items()}
    weights[name][3, 3] = torch.nan
    reference.save_pretrained(shutil.copytree(folder, tmp_path / "copy"), state_dict=weights)
    with pytest.raises(gp.InputError, match=f"NaN .* check its weights, starting with {name}"):
        gp.load_model(tmp_path / "copy")


@pytest.mark.parametrize(
    ("name", "blocks"),
    [
        ("granite", "model.layers"),
        ("mamba", "backbone.layers"),
        ("mpt", "transformer.blocks"),
        ("opt", "model.decoder.layers"),  # its blocks are wider than its last state
        ("one block", "model.layers"),
        ("convbert", "convbert.encoder.layer"),
        ("albert", "albert.encoder.albert_layer_groups"),  # one module, called for every layer
        ("xlm", "transformer.layer_norm2"),  # no module holds a whole block
    ],
)
def test_a_layer_is_its_blocks_own_output(name, blocks, saved, opened):
    network, reference, outputs = opened(name).network, saved(name)[1], []

    def record(_module, _arguments, output):
        outputs.append((output[0] if isinstance(output, tuple) else output)[0].clone())

    hooks = [block.register_forward_hook(record) for block in reference.get_submodule(blocks)]
    plain_logits(reference, SEQUENCES)
    for hook in hooks:
        hook.remove()
    assert network.layers == reference.config.num_hidden_layers
    for layer in range(network.layers):
        expected = np.concatenate(outputs[layer :: network.layers])
        found = network.states(SEQUENCES, EVERYWHERE, None, Place(layer))
        np.testing.assert_allclose(found, expected, rtol=0, atol=1e-5 * np.abs(expected).max())


def test_blocks_that_cannot_be_found_matter_only_when_a_layer_is_asked_for(opened):
    network = opened("causal xlnet").network  # its blocks put the position before the row
    assert network.layers == 3
    with pytest.raises(gp.InputError, match="blocks of .* cannot be found"):
        network.states(SEQUENCES, EVERYWHERE, None, Place(0))


def cpu_allocator_error():
    with pytest.raises(RuntimeError) as caught:
        torch.empty(2**60, dtype=torch.uint8)
    return caught.value


def fail_passes(monkeypatch, error, when):
    """Makes those forward passes of the model "one block" fail for whose inputs `when` holds."""
    original = transformers.PhiForCausalLM.forward

    @functools.wraps(original)
    def forward(model, **inputs):
        if when(inputs):
            raise error
        return original(model, **inputs)

    monkeypatch.setattr(transformers.PhiForCausalLM, "forward", forward)


def is_padded(inputs):
    return not inputs["attention_mask"].all()


PASSES = {
    "plain": lambda inputs: True,
    "padded": is_padded,
    "batched": lambda inputs: len(inputs["input_ids"]) > 1 and not is_padded(inputs),
    "cached": lambda inputs: "use_cache" in inputs,
    "with all layers": lambda inputs: "output_hidden_states" in inputs,
}


@pytest.mark.parametrize("where", PASSES)
def test_running_out_of_memory_comes_through_as_such(where, saved, monkeypatch):
    errors = [torch.OutOfMemoryError(), cpu_allocator_error(), MemoryError()]
    for error in errors:
        with monkeypatch.context() as patch:
            if where == "batched":  # tried only if padding is refused
                fail_passes(patch, ValueError("no padding"), is_padded)
            fail_passes(patch, error, PASSES[where])
            with pytest.raises(type(error)) as caught:
                gp.load_model(saved("one block")[0])
        assert caught.value is error


def test_a_model_that_refuses_batches_still_gives_the_plain_logits(saved, monkeypatch):
    folder, reference = saved("one block")
    fail_passes(monkeypatch, RuntimeError("one row only"), lambda x: len(x["input_ids"]) > 1)
    network = gp.load_model(folder).network
    assert not network.pads and not network.caches
    states = network.states(SEQUENCES, EVERYWHERE, None)
    assert_gives_logits(network, states, plain_logits(reference, SEQUENCES))


@pytest.mark.parametrize("error", [OSError("disk lost"), torch.AcceleratorError("device lost")])
def test_a_fault_of_the_machine_is_not_taken_for_a_refusal(error, saved, monkeypatch):
    fail_passes(monkeypatch, error, is_padded)
    with pytest.raises(gp.InputError, match=str(error)):
        gp.load_model(saved("one block")[0])
