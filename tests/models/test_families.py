"""Every family of the Flax decoder against transformers, layer by layer."""

import shutil
import subprocess
import sys
import types

import jax
import numpy as np
import pytest
import safetensors.numpy
import torch
import transformers

import geoprobe as gp
from geoprobe.core.place import Place
from geoprobe.models import checkpoint
from geoprobe.models.flax_backend.decoder import forward, pieces
from geoprobe.models.flax_backend.families import table
from geoprobe.models.flax_backend.families.family import UnsupportedOption
from geoprobe.models.flax_backend.network import FlaxNetwork
from geoprobe.models.flax_backend.packing import pack
from geoprobe.models.network import unembed
from tests import tiny

TEXTS = [" ".join(tiny.texts(4, 0)), "The old cat near the door", "The old dog"]
OTHER_OPTIONS = [
    ("GPT2", {"scale_attn_weights": False, "activation_function": "relu"}),
    ("GPTNeoX", {"use_parallel_residual": False, "attention_bias": False, "hidden_act": "silu"}),
    ("Qwen3", {"use_sliding_window": True, "sliding_window": 3, "max_window_layers": 1}),
    ("Gemma3Text", {"attention_bias": True, "final_logit_softcapping": 2.0}),
    ("OPT", {"enable_bias": False, "tie_word_embeddings": False}),
    ("GPTJ", {"rotary_dim": 8, "tie_word_embeddings": True}),
    ("GPTNeoX", {"rope_parameters": tiny.YARN, "rotary_pct": 0.5}),
    ("Qwen2", {"rope_scaling": {"type": "yarn", "factor": 4.0}}),
]


def open_pair(folder, kind, options):
    theirs = tiny.random_model(len(tiny.save_tokenizer(folder)), kind, **options)
    theirs.save_pretrained(folder)
    return gp.load_model(folder), theirs


@pytest.fixture(scope="module", params=tiny.FAMILIES)
def pair(request, tmp_path_factory):
    kind = request.param
    return open_pair(tmp_path_factory.mktemp(kind), kind, tiny.FAMILIES[kind])


def logits_of(model, states):
    return np.asarray(unembed(model.network.output_layer, model.network.logit_cap, states))


def assert_same_everywhere(ours, theirs, texts, tolerance):
    """The texts share a packed row. Errors are relative to the largest entry of a state."""
    assert isinstance(ours.network, FlaxNetwork) and ours.layers == len(tiny.blocks(theirs))
    sequences, _ = ours.tokenizer.contexts(texts)
    reads = [range(len(sequence)) for sequence in sequences]
    layers, logits = zip(*(tiny.torch_states(theirs, s) for s in sequences), strict=True)
    for layer in [*range(ours.layers), None]:
        found = ours.states_at(sequences, reads, Place.of(layer))
        found = logits_of(ours, found) if layer is None else found
        expected = np.concatenate(logits if layer is None else [each[layer] for each in layers])
        scale = np.abs(expected).max(1, keepdims=True)
        np.testing.assert_allclose(
            found / scale, expected / scale, atol=tolerance, err_msg=f"{layer}"
        )
    np.testing.assert_allclose(
        ours.encode(texts, layer=0), [each[0][-1] for each in layers], atol=1e-3, rtol=1e-3
    )


@pytest.mark.quick
def test_every_layer_and_the_logits(pair):
    assert_same_everywhere(*pair, TEXTS, 5e-5)


@pytest.mark.parametrize(("kind", "options"), OTHER_OPTIONS)
def test_other_options(tmp_path, kind, options):
    assert_same_everywhere(*open_pair(tmp_path, kind, options), TEXTS, 5e-5)


@pytest.mark.parametrize(
    "outer",
    [{"model.language_model.": "language_model.model.", "lm_head": "language_model.lm_head"}, {}],
    ids=["old names", "new names"],
)
def test_the_text_model_inside_gemma_3(tmp_path, outer):
    options = tiny.FAMILIES["Gemma3Text"] | {"final_logit_softcapping": 2.0}  # goes unheeded
    text = tiny.config_of(len(tiny.save_tokenizer(tmp_path)), "Gemma3Text", **options)
    vision = {"hidden_size": 8, "intermediate_size": 8, "num_hidden_layers": 1}
    vision |= {"num_attention_heads": 1, "image_size": 8, "patch_size": 4}
    config = transformers.Gemma3Config(
        text_config=text, vision_config=vision, mm_tokens_per_image=4, tie_word_embeddings=False
    )
    theirs = tiny.randomised(config)
    tensors = {key: tensor.numpy() for key, tensor in theirs.state_dict().items()}
    assert "model.language_model.norm.weight" in tensors
    for new, old in outer.items():
        tensors = {key.replace(new, old): tensor for key, tensor in tensors.items()}
    config.save_pretrained(tmp_path)
    safetensors.numpy.save_file(tensors, tmp_path / "model.safetensors")
    assert_same_everywhere(gp.load_model(tmp_path), theirs, TEXTS, 5e-5)


@pytest.mark.parametrize(
    "changes",
    [
        {},
        {"rope_theta": 1e4, "factor": 32.0, "original_max_position_embeddings": 4096},
        {"beta_fast": 8, "beta_slow": 2, "truncate": True},
        {"beta_fast": 1e6, "beta_slow": 1e-6},
        {"original_max_position_embeddings": 6},  # the ramp has no length
        {"attention_factor": 1.5},
        {"mscale": 2.0, "mscale_all_dim": 0.5},
        {"mscale": 2.0},
    ],
)
def test_yarn_at_the_sizes_of_real_models(changes):
    rope = tiny.YARN | {"rope_theta": 1e6, "original_max_position_embeddings": 32_768} | changes
    config = tiny.config_of(9, "Qwen3", head_dim=128, rope_parameters=rope)
    frequencies, gain = transformers.modeling_rope_utils.ROPE_INIT_FUNCTIONS["yarn"](config)
    layer = table.describe(config)[1].layers[0]
    np.testing.assert_allclose(layer.frequencies, frequencies, rtol=1e-5)
    assert layer.gain == pytest.approx(gain)


def test_blocks_of_one_shape_have_one_structure(pair):
    network, structures = pair[0].network, {}
    for shape, block in zip(network.shapes, network.decoder.blocks, strict=True):
        structure = jax.tree.flatten(jax.tree.map(np.shape, block))
        assert structures.setdefault(shape, structure) == structure


@pytest.mark.parametrize(
    "name",
    [
        "openai-community/gpt2",
        "EleutherAI/pythia-70m",
        pytest.param("HuggingFaceTB/SmolLM2-135M", marks=pytest.mark.slow),
    ],
)
def test_real_models(name):
    ours = gp.load_model(name)
    theirs = transformers.AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32)
    assert ours.opening == "<|endoftext|>"
    assert_same_everywhere(
        ours,
        theirs,
        ["The keys to the cabinet, which Zoë lost,"],
        2e-3 if "pythia" in name else 1e-4,
    )


def test_sampling_with_a_cache_past_the_sliding_window(pair):
    ours, theirs = pair
    prompts = ["", "The old cat near the door"]
    samples = ours.generate(jax.random.key(0), prompts, 9, 1.0)
    for prompt, sample in zip(ours.tokenizer.prompts(prompts), samples, strict=True):
        logits = tiny.torch_states(theirs, prompt + sample.tokens[:-1])[1][len(prompt) - 1 :]
        np.testing.assert_allclose(logits_of(ours, sample.states), logits, atol=2e-3)
        surprisals = -jax.nn.log_softmax(logits)[np.arange(len(logits)), sample.tokens]
        np.testing.assert_allclose(sample.nats, surprisals, atol=2e-3)
    assert max(len(sample.tokens) for sample in samples) == 9


def test_bfloat16_weights_give_float32_states_close_to_the_others(pair):
    exact = pair[0].encode(TEXTS)
    rounded = gp.load_model(pair[0].name, dtype="bfloat16").encode(TEXTS)
    assert rounded.dtype == np.float32
    assert 0 < np.linalg.norm(rounded - exact) < 0.1 * np.linalg.norm(exact)


def test_a_pass_that_stops_can_start_again(pair):
    model = pair[0]
    (sequence,), _ = model.tokenizer.contexts(TEXTS[:1])
    (batch,) = pack([sequence], [[len(sequence) - 1]], 64, None)
    halfway = model.states_at([sequence], [range(len(sequence))], Place(0))
    through = forward.Pass(model.network.parts, batch.view)
    through.run(through.embed(batch.tokens), Place(-1))  # which gives it any luggage
    found = through.run(np.resize(halfway, (64, 32)), Place(0), reads=batch.reads)
    np.testing.assert_allclose(found, model.encode(TEXTS[:1]), atol=1e-5)


UNSUPPORTED = [
    ("Llama", {"rope_parameters": {"rope_type": "dynamic", "factor": 4.0}}, "rope_type='dynamic'"),
    ("Llama", {"hidden_act": "tanh"}, "hidden_act='tanh'"),
    ("Llama", {"is_causal": False}, "is_causal=False"),
    ("GPT2", {"add_cross_attention": True}, "add_cross_attention=True"),
    ("Gemma3Text", {"use_bidirectional_attention": True}, "use_bidirectional_attention=True"),
    ("Gemma3Text", {"attn_logit_softcapping": 2.0}, "attn_logit_softcapping=2.0"),
    ("Phi", {}, "model_type='phi'"),
]
LONGROPE = {"rope_type": "longrope", "short_factor": [1.0] * 4, "long_factor": [8.0] * 4}
LONGROPE |= {"factor": 4.0, "original_max_position_embeddings": 24}


@pytest.mark.parametrize(
    ("kind", "options", "named"),
    [
        ("OPT", {"word_embed_proj_dim": 16}, "word_embed_proj_dim=16"),
        ("OPT", {"do_layer_norm_before": False}, "do_layer_norm_before=False"),
        ("OPT", {"_remove_final_layer_norm": True}, "_remove_final_layer_norm=True"),
        ("OPT", {"layer_norm_elementwise_affine": False}, "elementwise_affine=False"),
        ("Llama", {"partial_rotary_factor": 0.5}, "partial_rotary_factor=0.5"),
        ("Llama", {"rope_parameters": LONGROPE}, "rope_type='longrope'"),
        ("Olmoe", {"clip_qkv": 2.0}, "clip_qkv=2.0"),
        ("Gemma4Text", {"use_bidirectional_attention": "all"}, "use_bidirectional_attention"),
        ("Gemma", {"use_bidirectional_attention": True}, "use_bidirectional_attention=True"),
        ("Qwen3", {"rope_parameters": tiny.YARN | {"truncate": False}}, "truncate=False"),
        ("GPTNeo", {"attention_types": [[["global", "sparse"], 1]]}, "'sparse'"),
        ("Llama", {"per_layer_config": {1: {"skip": ["mlp"]}}}, "is_heterogeneous"),
        ("Gemma3", {"quantization_config": {"bits": 4}}, "quantization_config"),
        ("Gemma3", {"text_config": {"attn_logit_softcapping": 2.0}}, "attn_logit_softcapping"),
    ],
)
def test_a_variant_that_the_decoder_cannot_run_exactly_is_left_to_torch(kind, options, named):
    with pytest.raises(UnsupportedOption, match=named):
        table.describe(tiny.config_of(9, kind, **options))


@pytest.mark.parametrize(("kind", "options", "named"), UNSUPPORTED)
def test_without_torch_an_option_that_we_lack_is_refused_by_name(
    tmp_path, monkeypatch, kind, options, named
):
    tiny.save_random(tmp_path, kind, **options)

    def refuse(name):
        raise ImportError(name)

    monkeypatch.setattr(checkpoint, "importlib", types.SimpleNamespace(import_module=refuse))
    with pytest.raises(gp.InputError, match=f"{named}.*torch extra"):
        gp.load_model(tmp_path)


def test_with_torch_it_goes_to_the_fallback(tmp_path):
    ours, theirs = open_pair(tmp_path, *UNSUPPORTED[0][:2])
    (sequence,), _ = ours.tokenizer.contexts(TEXTS[:1])
    found = logits_of(ours, ours.encode(TEXTS[:1]))[0]
    np.testing.assert_allclose(found, tiny.torch_states(theirs, sequence)[1][-1], atol=1e-3)


def test_checkpoints_in_bfloat16_open_where_torch_cannot_be_imported(tmp_path):
    usual, pickled = tmp_path / "safetensors", tmp_path / "torch file"
    theirs = tiny.random_model(len(tiny.save_tokenizer(usual)), "Llama").bfloat16()
    theirs.save_pretrained(usual)
    shutil.copytree(usual, pickled, ignore=lambda *_: ["model.safetensors"])
    torch.save(theirs.state_dict(), pickled / "pytorch_model.bin")
    code = (
        "import sys; sys.modules['torch'] = None; import geoprobe as gp\n"
        "for name in sys.argv[1:]: print(*gp.load_model(name).encode('The cat', layer=1)[0])"
    )
    printed = subprocess.check_output([sys.executable, "-c", code, usual, pickled], text=True)
    expected = np.tile(gp.load_model(usual).encode("The cat", layer=1)[0], 2)
    np.testing.assert_allclose(np.array(printed.split(), float), expected, rtol=1e-4)


@pytest.mark.parametrize("layer", [-1, 2, 0.5, "0", True])
def test_a_layer_that_the_model_lacks(tiny_model, layer):
    with pytest.raises(gp.InputError, match="no layer .*choose 0 to 1"):
        tiny_model.encode("The cat", layer=layer)


def test_packing_computes_a_shared_prefix_once():
    (batch,) = pack([[0, 5, 6, 7], [0, 5, 6, 8], [0, 9]], [[3], [3], [1]], 1024, None)
    assert batch.tokens[0, :7].tolist() == [0, 5, 6, 7, 8, 9, 0]
    assert batch.view.positions[0, :6].tolist() == [0, 1, 2, 3, 3, 1]
    assert np.flatnonzero(batch.view.mask[0, 4]).tolist() == [0, 1, 2, 4]


def test_unlike_layers_and_texts_of_many_lengths_compile_few_shapes(tmp_path):
    options = tiny.FAMILIES["Gemma3Text"] | {"intermediate_size": 40}
    model, shapes = (
        open_pair(tmp_path, "Gemma3Text", options)[0],
        pieces.run_piece._plain._cache_size,
    )
    before = shapes()
    model.encode([" ".join(tiny.texts(1 + n % 8, n)) for n in range(200)])
    assert 1 <= shapes() - before <= 2 * 3  # attention, and the MLP for all tokens and for some
