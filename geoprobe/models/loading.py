"""Opens a model: in Flax if the decoder implements it, and otherwise through torch."""

import os
from collections.abc import Mapping
from typing import Any

from geoprobe.core.arrays import in_float32
from geoprobe.core.errors import InputError
from geoprobe.core.out_of_memory import raise_if_out_of_memory
from geoprobe.models.checkpoint import (
    IN_MEMORY,
    Checkpoint,
    find_checkpoint,
    import_torch,
    snapshot_model,
)
from geoprobe.models.flax_backend.families import table
from geoprobe.models.flax_backend.families.family import UnsupportedOption
from geoprobe.models.flax_backend.network import FlaxNetwork
from geoprobe.models.flax_backend.weights import Weights
from geoprobe.models.model import Model
from geoprobe.models.network import Network
from geoprobe.models.text.chat import ChatTemplate
from geoprobe.models.text.special_tokens import find_special_tokens
from geoprobe.models.text.tokenizer import Tokenizer


def _network(
    name: str, checkpoint: Checkpoint, config: Any, dtype: str, shard: bool | None
) -> Network:
    if config.is_encoder_decoder:
        raise InputError(f"{name} is an encoder-decoder; choose a causal or a masked model.")
    try:
        family, architecture = table.describe(config)
    except UnsupportedOption as option:
        if shard:
            raise InputError(f"{name} has {option}, so it runs in torch, unsharded.") from None
        checkpoint.check_no_shadowed_tensors()
        import_torch(f"{name} has {option}, which the Flax decoder does not implement, so it")
        from geoprobe.models.torch_backend.network import TorchNetwork

        return TorchNetwork(checkpoint.folder, config, dtype, name)
    weights = Weights(family, architecture, checkpoint.tensors, name)
    return FlaxNetwork(architecture, weights, dtype, shard)


@in_float32
def load_model(
    name: Any,
    tokenizer: Any = None,
    *,
    revision: str | None = None,
    dtype: str = "float32",
    opening: str | None = None,
    shard: bool | None = None,
    template_options: Mapping[str, Any] | None = None,
) -> Model:
    """Opens a Hugging Face model. No code that comes with a checkpoint is ever run.

    The families in docs/models.md run in Flax. With the `torch` extra, any other causal or masked
    model opens whose logits are an affine map of its last state.

    Args:
        name: A hub name, a folder, or a transformers model, which is copied as it is now.
        tokenizer: The tokenizer, if `name` is a transformers model in memory.
        revision: A commit, tag or branch on the hub.
        dtype: "bfloat16" halves the layers' memory. Scores are computed in float32 either way.
        opening: The text that starts every context, such as "<s>", or "" for none. By default it
            is what the tokenizer's template adds, or else its BOS.
        shard: Whether each device holds only a part of the weights; by default if they do not fit.
        template_options: Variables for the chat template. By default `enable_thinking` is False,
            and a template that prints today's date gets the `date` "2024-07-26".
    """
    if dtype not in ("float32", "bfloat16"):
        raise InputError(f"dtype must be float32 or bfloat16, not {dtype!r}.")
    if not isinstance(opening, str | None):
        raise InputError(f'opening must be text, such as "<s>" or "", not {opening!r:.40}.')
    if not isinstance(revision, str | None):
        raise InputError(f"revision must be text, not {revision!r:.40}.")
    if isinstance(name, str | os.PathLike):
        if tokenizer is not None:
            raise InputError(f"{name} has its own tokenizer; pass one only with a model in memory.")
        name = os.fspath(name)
        checkpoint = find_checkpoint(name, revision)
    else:
        checkpoint = snapshot_model(name, tokenizer)
        name = f"{name.config.name_or_path or type(name).__name__}{IN_MEMORY}"
    import transformers

    try:
        config = transformers.AutoConfig.from_pretrained(checkpoint.folder, trust_remote_code=False)
        network = _network(name, checkpoint, config, dtype, shard)
        # With mistral-common installed, Mistral's own tokenizer would come, which has no template.
        hf_tokenizer = transformers.AutoTokenizer.from_pretrained(
            checkpoint.folder, trust_remote_code=False, mistral_format=False
        )
    except InputError:
        raise
    except Exception as error:  # transformers has no one error for a file that it cannot use
        raise_if_out_of_memory(error)
        cause = str(error).strip().partition("\n")[0]
        raise InputError(f"transformers could not open {name}: {cause}") from error
    config = config.get_text_config()
    generation = checkpoint.read_settings("generation_config.json")
    special = find_special_tokens(hf_tokenizer, config, generation, opening)
    if len(special.opening) >= network.window:
        raise InputError(f"The opening fills the window of {network.window} tokens; shorten it.")
    wrapped_tokenizer = Tokenizer(
        hf_tokenizer, special, config.vocab_size, network.window, network.masked
    )
    return Model(
        name,
        checkpoint,
        dtype,
        network,
        wrapped_tokenizer,
        ChatTemplate(hf_tokenizer, template_options),
        config,
    )
