"""A toy language with subject-verb agreement, and tiny Hugging Face models of it."""

import copy
import itertools
import shutil
from pathlib import Path

import numpy as np
import pytest
import safetensors.torch
import tokenizers
import torch
import transformers

torch.set_num_threads(1)  # threads only slow models this small

NOUNS = ["cat", "dog", "bird", "kid", "cook", "pilot"]
PLACES = ["near the door", "by the river", "in the town", "on the hill", "at the gate"]
ADJECTIVES = ["old", "small", "kind", "tall", "calm"]
VERBS = [("is", "are"), ("was", "were"), ("has", "have"), ("runs", "run"), ("sings", "sing")]
VERBS += [("walks", "walk")]
LONG_VERB = ("walkzs", "walkz")  # never seen, so several tokens, and the first is shared
EOS = "<|endoftext|>"
THINGS = [f"{noun}{end}" for noun in NOUNS for end in ("", "s")] + ADJECTIVES
THINGS += ["door", "river", "town", "hill", "gate"]
CLASSES = dict(zip(THINGS, itertools.cycle(["is", "was", "has"])))

TRAINED = Path(__file__).parent / "trained"
LAYERS = {"agreement": 2, "copying": 3}
"""The stored models: one knows `texts`, and the other `sentences_about`."""


def sentences(count, seed):
    """Rows of context, fact, foil and suffix."""
    random = np.random.default_rng(seed)
    for _ in range(count):
        plural, pair = random.integers(2), VERBS[random.integers(len(VERBS))]
        subject = f"{random.choice(ADJECTIVES)} {random.choice(NOUNS)}{'s' * plural}"
        context = f"The {subject} {random.choice(PLACES)}"
        yield context, pair[plural], pair[1 - plural], f" {random.choice(['here', 'now'])}."


def texts(count, seed):
    return [f"{context} {fact}{suffix}" for context, fact, _, suffix in sentences(count, seed)]


def sentences_about(thing):
    """Two sentences in spans. The thing itself answers the first, and its class the second."""
    for start, place in itertools.product(("The", "The old", "The calm"), PLACES):
        yield [(start, f" {thing}", f" {place}", end) for end in (" here", " now")]


def write_inputs(folder):
    folder.mkdir(exist_ok=True)
    rows = [("sg", "pl"), *VERBS, LONG_VERB]
    (folder / "number.tsv").write_text("\n".join(map("\t".join, rows)))
    rows = [("context", "fact", "foil", "suffix", "source")]
    rows += [(*row, f"=page{index}") for index, row in enumerate(sentences(400, 1))]
    (folder / "examples.tsv").write_text("\n".join(map("\t".join, rows)))
    (folder / "text.txt").write_text("\n".join(texts(300, 2)))
    return folder


def train_vocabulary(folder, corpus=()):
    """Byte pairs are merged by their counts, so rounding plays no part in it."""
    core = tokenizers.ByteLevelBPETokenizer()
    core.train_from_iterator(
        [*texts(500, 0), *corpus], 500, special_tokens=[EOS], show_progress=False
    )
    core.save_model(str(folder))


def save_tokenizer(folder, corpus=(), **options):
    """Like the French GPT-2's: EOS has id 0, there is no pad token, and `max_len` is too low.

    It has the stored models' vocabulary, unless it must also know the words of a `corpus`.
    """
    folder.mkdir(parents=True, exist_ok=True)
    if corpus:
        train_vocabulary(folder, corpus)
    else:
        for name in ("vocab.json", "merges.txt"):
            shutil.copyfile(TRAINED / name, folder / name)
    tokenizer = transformers.GPT2Tokenizer.from_pretrained(folder, model_max_length=50, **options)
    tokenizer.save_pretrained(folder)
    return tokenizer


def gpt2(vocabulary, **options):
    torch.manual_seed(0)
    sizes = {"n_embd": 32, "n_layer": 2, "n_head": 4, "n_positions": 96}
    drops = {"resid_pdrop": 0, "embd_pdrop": 0, "attn_pdrop": 0}
    config = transformers.GPT2Config(
        vocab_size=vocabulary, bos_token_id=0, eos_token_id=0, **sizes | drops | options
    )
    return transformers.GPT2LMHeadModel(config)


def save_trained(folder, name):
    """Writes a float32 checkpoint of the stored model of this name."""
    model = gpt2(len(save_tokenizer(folder)), n_layer=LAYERS[name])
    model.transformer.load_state_dict(safetensors.torch.load_file(TRAINED / f"{name}.safetensors"))
    model.save_pretrained(folder)
    return folder


def random_model(vocabulary, kind, **options):
    """An untrained causal model with weights, norms and biases large enough for a slip to show."""
    return randomised(config_of(vocabulary, kind, **options))


def config_of(vocabulary, kind, **options):
    kind, sizes = kind.split()[0], {"hidden_size": 32, "num_hidden_layers": 2}
    sizes |= {"num_attention_heads": 4}
    if kind == "Gemma4Text":
        sizes |= {"vocab_size_per_layer_input": vocabulary}
    sizes |= {"max_position_embeddings": 96}
    if kind not in ("GPT2", "GPTJ"):
        sizes |= {"ffn_dim" if kind == "OPT" else "intermediate_size": 48}
    if kind == "GPTNeo":  # it counts its layers before it learns their common name
        sizes |= {"num_layers": sizes.pop("num_hidden_layers")}
    if not kind.startswith(("GPT", "OPT")):
        sizes |= {"num_key_value_heads": 2, "head_dim": 8}
    ids = {"bos_token_id": 0, "eos_token_id": 0, "pad_token_id": None}
    return getattr(transformers, f"{kind}Config")(
        vocab_size=vocabulary, **copy.deepcopy(sizes | ids | options)
    )


def randomised(config, kind=transformers.AutoModelForCausalLM):
    torch.manual_seed(0)
    model = kind.from_config(config, attn_implementation="eager")
    with torch.no_grad():
        for parameter in model.parameters():
            parameter += 0.3 * torch.randn_like(parameter)
        for name, tensor in model.state_dict().items():
            if name.endswith("layer_scalar"):  # Gemma 4's, which is no parameter
                tensor.uniform_(0.6, 1.4)
            if name.endswith("A_log"):  # or a recurrence would forget all but the last token
                tensor -= 4
    return model.eval()


def save_random(folder, kind="Llama", **options):
    random_model(len(save_tokenizer(folder)), kind, **options).save_pretrained(folder)
    return folder


LLAMA3 = {"rope_type": "llama3", "rope_theta": 50.0, "factor": 8.0, "low_freq_factor": 1.0}
LLAMA3 |= {"high_freq_factor": 4.0, "original_max_position_embeddings": 32}
YARN = {"rope_type": "yarn", "rope_theta": 20.0, "factor": 4.0}
YARN |= {"original_max_position_embeddings": 24}
_MIXED = {"sliding_window": 5, "layer_types": ["sliding_attention", "full_attention"]}
_GEMMA = _MIXED | {"head_dim": 12, "query_pre_attn_scalar": 5, "rms_norm_eps": 0.1}
_ROPE = {"rope_type": "default", "rope_theta": 30.0}
_GROWING_QUERIES = {"llama_4_scaling_beta": 0.5, "original_max_position_embeddings": 3}
_LONGROPE = {"rope_type": "longrope", "short_factor": [1.0, 2.0, 3.0], "long_factor": [9.0] * 3}
_RECURRENT = {"linear_num_key_heads": 3, "linear_num_value_heads": 6, "linear_key_head_dim": 5}
_RECURRENT |= {
    "linear_value_head_dim": 7,
    "rope_parameters": _ROPE | {"partial_rotary_factor": 0.5},
}
_GEMMA_4 = _MIXED | {"global_head_dim": 16, "final_logit_softcapping": 3.0, "rms_norm_eps": 0.1}
FAMILIES = {
    "GPT2": {"n_inner": 20, "scale_attn_by_inverse_layer_idx": True, "layer_norm_epsilon": 0.1},
    "GPTNeoX": {"rotary_pct": 0.5, "rotary_emb_base": 30, "layer_norm_eps": 0.1},
    "Llama": {"rope_parameters": LLAMA3, "attention_bias": True, "mlp_bias": True, "head_dim": 12},
    "Mistral": {"sliding_window": 4, "rms_norm_eps": 0.1, "num_key_value_heads": 1},
    "Qwen2": {"use_sliding_window": True, "sliding_window": 5, "max_window_layers": 1},
    "Qwen3": {"attention_bias": True, "head_dim": 12, "tie_word_embeddings": True},
    "Gemma2": _GEMMA | {"attn_logit_softcapping": 2.0, "final_logit_softcapping": 3.0},
    "Gemma3Text": _GEMMA
    | {"rope_local_base_freq": 20.0, "rope_theta": 90.0}
    | {"rope_scaling": {"rope_type": "linear", "factor": 3.0}},
    "GPTJ": {"rotary_dim": 6, "n_inner": 20, "layer_norm_epsilon": 0.1},
    "GPTNeo": {"attention_types": [[["global", "local"], 1]], "window_size": 4},
    "OPT": {"activation_function": "gelu"},
    "Olmo2": {"attention_bias": True, "rms_norm_eps": 0.1, "rope_theta": 30.0},
    "Phi3": {"sliding_window": 4, "rope_theta": 30.0, "original_max_position_embeddings": 96},
    "SmolLM3": {"rope_parameters": YARN, "no_rope_layer_interval": 2, "mlp_bias": True}
    | {"use_sliding_window": True, "sliding_window": 5},
    "Gemma": {"attention_bias": True, "head_dim": 12, "rms_norm_eps": 0.1, "hidden_act": "gelu"},
    "Olmo3": _MIXED | {"rope_parameters": {"sliding_attention": _ROPE, "full_attention": YARN}},
    "Ministral": _MIXED | {"rope_theta": 30.0},
    "Ministral3": {"rope_parameters": YARN | _GROWING_QUERIES, "sliding_window": 6},
    "Phi3 long": {"rope_parameters": _LONGROPE, "original_max_position_embeddings": 96}
    | {"max_position_embeddings": 960, "partial_rotary_factor": 0.75},
    "Mixtral": {"num_local_experts": 4, "num_experts_per_tok": 2, "sliding_window": 5},
    "Olmoe": {"num_experts": 4, "num_experts_per_tok": 3, "attention_bias": True},
    "Qwen3Moe": {"num_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 12}
    | {"norm_topk_prob": True, "mlp_only_layers": [0]},
    "Qwen3_5Text": _RECURRENT | {"layer_types": ["linear_attention", "full_attention"]},
    "Gemma4Text": _GEMMA_4
    | {"layer_types": _MIXED["layer_types"] * 2, "num_hidden_layers": 4, "num_kv_shared_layers": 2}
    | {"hidden_size_per_layer_input": 6, "use_double_wide_mlp": True},
    "Gemma4Text experts": _GEMMA_4
    | {"enable_moe_block": True, "num_experts": 4, "top_k_experts": 2, "moe_intermediate_size": 12}
    | {"attention_k_eq_v": True, "num_global_key_value_heads": 1, "hidden_size_per_layer_input": 0},
}
"""Each family of the Flax decoder, with options that are not its defaults.

A second word in a name marks a variant.
"""
UNLIKE = ["GPT2", "GPTNeoX", "Gemma3Text", "Olmo2", "Qwen3Moe", "Qwen3_5Text", "Gemma4Text"]
"""Together these have every kind of block, for tests of what lies above the families."""


def mark_slow_except(kinds, *fast_kinds):
    """Returns `kinds` as test parameters, of which only `fast_kinds` run in CI."""
    return [k if k in fast_kinds else pytest.param(k, marks=pytest.mark.slow) for k in kinds]


def blocks(model):
    body = model.get_decoder()
    return body.h if hasattr(body, "h") else body.layers


def stream_of(output):
    """The residual stream in a block's output. GPT-Neo's blocks return a tuple."""
    return output[0] if isinstance(output, tuple) else output


def torch_states(model, sequence):
    """Each block's output and the logits, at every position, by transformers."""
    outputs = []
    hooks = [b.register_forward_hook(lambda _, __, out: outputs.append(out)) for b in blocks(model)]
    with torch.no_grad():
        logits = model(torch.tensor([sequence])).logits[0].numpy()
    for hook in hooks:
        hook.remove()
    return [stream_of(output)[0].numpy() for output in outputs], logits
