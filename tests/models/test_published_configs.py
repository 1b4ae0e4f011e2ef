"""Configurations in the style of the published ones take the Flax path, with the right layers.

They have the old spellings and the leftover keys of real config.json files. A size that is left
out is the default of transformers' class.
"""

import json

import pytest
import transformers

from geoprobe.models.flax_backend.families import table

LEFTOVERS = {"torch_dtype": "bfloat16", "_name_or_path": "x", "gradient_checkpointing": False}
CONFIGS = {
    "gpt-j-6b": """{"model_type": "gptj", "n_inner": null, "rotary": true, "rotary_dim": 64,
        "scale_attn_weights": true, "summary_type": "cls_index", "tie_word_embeddings": false,
        "tokenizer_class": "GPT2Tokenizer"}""",
    "gpt-neo-125m": """{"model_type": "gpt_neo", "attention_types": [[["global", "local"], 6]],
        "hidden_size": 768, "num_heads": 12, "num_layers": 12, "intermediate_size": null,
        "embed_dropout": 0, "summary_first_dropout": 0.1, "window_size": 256}""",
    "opt-6.7b": """{"model_type": "opt", "_remove_final_layer_norm": false, "prefix": "</s>",
        "activation_dropout": 0.0, "do_layer_norm_before": true, "dropout": 0.1, "ffn_dim": 16384,
        "hidden_size": 4096, "init_std": 0.02, "layerdrop": 0.0, "num_attention_heads": 32,
        "num_hidden_layers": 32, "word_embed_proj_dim": 4096}""",
    "OLMo-2-1B": """{"model_type": "olmo2", "hidden_size": 2048, "intermediate_size": 8192,
        "num_hidden_layers": 16, "num_attention_heads": 16, "num_key_value_heads": 16,
        "rms_norm_eps": 1e-6, "rope_theta": 500000, "rope_scaling": null, "vocab_size": 100352}""",
    "Phi-3-mini-4k": """{"model_type": "phi3", "attention_bias": false, "rope_scaling": null,
        "auto_map": {"AutoConfig": "configuration_phi3.Phi3Config"}, "rope_theta": 10000.0,
        "original_max_position_embeddings": 4096, "sliding_window": 2047}""",
    "SmolLM3-3B": """{"model_type": "smollm3", "max_position_embeddings": 65536,
        "no_rope_layer_interval": 4, "pretraining_tp": 2, "rope_scaling": null,
        "rope_theta": 5000000.0, "sliding_window": null, "use_sliding_window": false}""",
    "gemma-2b": """{"model_type": "gemma", "hidden_act": "gelu", "hidden_activation": null,
        "hidden_size": 2048, "intermediate_size": 16384, "num_attention_heads": 8,
        "num_hidden_layers": 18, "num_key_value_heads": 1, "rope_scaling": null}""",
    "gemma-3-4b": """{"model_type": "gemma3", "eos_token_id": [1, 106], "mm_tokens_per_image": 256,
        "text_config": {"model_type": "gemma3_text", "hidden_size": 2560, "num_hidden_layers": 34,
            "intermediate_size": 10240, "rope_scaling": {"factor": 8.0, "rope_type": "linear"},
            "sliding_window": 1024},
        "vision_config": {"model_type": "siglip_vision_model", "vision_use_head": false}}""",
    "Qwen2.5 with YaRN": """{"model_type": "qwen2", "rope_theta": 1000000.0,
        "sliding_window": 131072, "use_sliding_window": false, "rope_scaling":
        {"type": "yarn", "factor": 4.0, "original_max_position_embeddings": 32768}}""",
    "Olmo-3-7B": """{"model_type": "olmo3", "max_position_embeddings": 65536, "rope_theta": 500000,
        "rope_scaling": {"rope_type": "yarn", "factor": 8.0, "attention_factor": 1.2079441541679836,
            "beta_fast": 32, "beta_slow": 1, "original_max_position_embeddings": 8192}}""",
    "Ministral-8B": """{"model_type": "mistral", "num_hidden_layers": 2, "sliding_window": 32768,
        "head_dim": 128, "layer_types": ["full_attention", "sliding_attention"]}""",
    "Mistral-Small-3.1": """{"model_type": "mistral3", "image_token_index": 10,
        "spatial_merge_size": 2, "vision_config": {"model_type": "pixtral"},
        "text_config": {"model_type": "mistral", "num_hidden_layers": 40,
            "sliding_window": null}}""",
    "Mixtral-8x7B": """{"model_type": "mixtral", "num_local_experts": 8, "num_experts_per_tok": 2,
        "output_router_logits": false, "router_aux_loss_coef": 0.02, "sliding_window": null}""",
    "OLMoE": """{"model_type": "olmoe", "clip_qkv": null, "intermediate_size": 1024,
        "norm_topk_prob": false, "num_experts": 64, "router_aux_loss_coef": 0.01}""",
    "Qwen3-30B-A3B": """{"model_type": "qwen3_moe", "head_dim": 128, "max_window_layers": 48,
        "num_hidden_layers": 48, "mlp_only_layers": [], "norm_topk_prob": true, "num_experts": 128,
        "sliding_window": null, "use_sliding_window": false}""",
    "Qwen3.5-9B": """{"model_type": "qwen3_5", "image_token_id": 248056, "text_config": {
        "model_type": "qwen3_5_text", "attn_output_gate": true, "full_attention_interval": 4,
        "mamba_ssm_dtype": "float32", "mtp_num_hidden_layers": 1, "rope_parameters": {
            "rope_type": "default", "rope_theta": 10000000, "partial_rotary_factor": 0.25,
            "mrope_interleaved": true, "mrope_section": [11, 11, 10]}}}""",
    "gemma-4-E2B": """{"model_type": "gemma4", "audio_token_id": 258881, "text_config": {
        "model_type": "gemma4_text", "num_hidden_layers": 35, "num_kv_shared_layers": 20,
        "global_head_dim": 512, "num_global_key_value_heads": null,
        "final_logit_softcapping": 30.0, "use_double_wide_mlp": true}}""",
}


@pytest.mark.parametrize(
    ("name", "layers", "reaches", "rotating"),
    [
        ("gpt-j-6b", 28, {None}, 28),
        ("gpt-neo-125m", 12, {None, 256}, 0),
        ("opt-6.7b", 32, {None}, 0),
        ("OLMo-2-1B", 16, {None}, 16),
        ("Phi-3-mini-4k", 32, {2047}, 32),
        ("SmolLM3-3B", 36, {None}, 27),
        ("gemma-2b", 18, {None}, 18),
        ("gemma-3-4b", 34, {None, 1024}, 34),
        ("Qwen2.5 with YaRN", 32, {None}, 32),
        ("Olmo-3-7B", 32, {None, 4096}, 32),
        ("Ministral-8B", 2, {None, 32768}, 2),
        ("Mistral-Small-3.1", 40, {None}, 40),
        ("Mixtral-8x7B", 32, {None}, 32),
        ("OLMoE", 16, {None}, 16),
        ("Qwen3-30B-A3B", 48, {None}, 48),
        ("Qwen3.5-9B", 32, {None}, 32),
        ("gemma-4-E2B", 35, {None, 512}, 35),
    ],
)
def test_it_runs_in_flax(tmp_path, name, layers, reaches, rotating):
    (tmp_path / "config.json").write_text(json.dumps(json.loads(CONFIGS[name]) | LEFTOVERS))
    _, architecture = table.describe(transformers.AutoConfig.from_pretrained(tmp_path))
    assert len(architecture.layers) == layers
    assert {layer.reach for layer in architecture.layers} == reaches
    assert sum(any(layer.frequencies) for layer in architecture.layers) == rotating
    assert architecture.tied == name.startswith(("gpt-neo", "opt", "Smol", "gemma", "Mistral"))
