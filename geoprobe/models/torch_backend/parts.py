"""Finds the modules of a user's own transformers model, without running it."""

from typing import Any

import torch
import transformers

from geoprobe.core.errors import InputError


def _models_in(module: Any) -> list[Any]:
    """The outermost transformers models in a module."""
    if isinstance(module, transformers.PreTrainedModel):
        return [module]
    return list({model for child in module.children() for model in _models_in(child)})


def _unwrapped(given: Any) -> Any:
    """The transformers model itself, inside any wrappers, such as PEFT's or `torch.compile`'s."""
    models = _models_in(given) if isinstance(given, torch.nn.Module) else []
    if not models:
        raise InputError(f"Expected a transformers model in torch, not {given!r:.40}.")
    if len(models) > 1:
        raise InputError(f"{type(given).__name__} holds {len(models)} models; pass one of them.")
    if models[0].config.is_encoder_decoder:
        raise InputError("The model is an encoder-decoder; attach to a causal or a masked model.")
    return models[0]


class Parts:
    """The modules of a model that an edit watches or changes.

    Attributes:
        model: The transformers model inside any wrappers.
        body: The module that takes the tokens and calls the blocks.
        blocks: Empty if the model has no list of them.
        prompt_learner: PEFT's wrapper, if an adapter of it puts virtual tokens before the input.
    """

    def __init__(self, given: Any) -> None:
        model = _unwrapped(given)
        nested = hasattr(model.config, "text_config") or hasattr(model.base_model, "decoder")
        self.model = model
        self.body = model.get_decoder() if nested else model.base_model
        count = getattr(model.config.get_text_config(), "num_hidden_layers", None)
        lists = (part for part in self.body.modules() if isinstance(part, torch.nn.ModuleList))
        self.blocks: Any = next((blocks for blocks in lists if len(blocks) == count), [])
        self.prompt_learner = next(filter(_learns_a_prompt, given.modules()), None)

    def site(self, layer: int | None, width: int) -> Any:
        """The module to hook: block `layer`, or for None the output embedding.

        Raises if the model has no such module, or if its states are not `width` wide.
        """
        if layer is None:
            module = self.model.get_output_embeddings()
            if module is None:
                raise InputError(
                    "The model has no output embedding; load it with its language head."
                )
            model_width = module.in_features
        elif not self.blocks:
            name = type(self.model).__name__
            raise InputError(f"{name} has no list of blocks; attach at the final state.")
        elif layer >= len(self.blocks):
            raise InputError(f"The model has no layer {layer}; choose 0 to {len(self.blocks) - 1}.")
        else:
            module = self.blocks[layer]
            model_width = self.model.config.get_text_config().hidden_size
        if model_width != width:
            raise InputError(
                f"The subspace has width {width} but the model's states have width {model_width}; "
                "take both from the same model."
            )
        return module

    def virtual_tokens(self) -> int:
        """How many tokens of its own the adapter that is now in use puts before the input."""
        if self.prompt_learner is None or not self.prompt_learner.has_active_enabled_adapter:
            return 0
        return getattr(self.prompt_learner.active_peft_config, "num_virtual_tokens", 0)


def _learns_a_prompt(module: Any) -> bool:
    return any(config.is_prompt_learning for config in getattr(module, "peft_config", {}).values())
