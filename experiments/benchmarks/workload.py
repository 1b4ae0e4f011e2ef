"""What the benchmarks run on: a real model and real contexts, or random ones."""

import dataclasses
import functools
from collections.abc import Callable
from typing import Any

import numpy as np
import transformers

import geoprobe as gp
from geoprobe.data.splits import subsample_rows
from geoprobe.models.flax_backend.families.table import describe
from geoprobe.models.flax_backend.network import FlaxNetwork
from geoprobe.models.flax_backend.weights import Weights
from geoprobe.models.model import Model
from support.experiment import Experiment


@dataclasses.dataclass(frozen=True)
class Workload:
    """A network, its head and some token sequences."""

    name: str
    load_torch: Callable[[], Any]  # the same weights in transformers
    network: FlaxNetwork
    head: gp.Head
    sequences: list[list[int]]

    @functools.cached_property
    def _states(self) -> np.ndarray:
        reads = [range(1, len(sequence)) for sequence in self.sequences]
        return np.random.default_rng(0).permutation(
            self.network.states(self.sequences, reads, None)
        )

    def states(self, count: int) -> np.ndarray:
        """States at all positions of the sequences, repeated if there are too few."""
        return np.resize(self._states, (count, self._states.shape[1]))


def _prepare_for_inference(torch_model: Any) -> Any:
    import torch

    device = "cuda" if torch.cuda.is_available() else "cpu"
    return torch_model.eval().requires_grad_(False).to(device)


def load_torch_model(model: Model) -> Any:
    """Loads the checkpoint of `model` in transformers, with the same dtype, on a GPU if any."""
    load = transformers.AutoModelForCausalLM.from_pretrained
    return _prepare_for_inference(load(model.checkpoint.folder, dtype=model.dtype))


def real(experiment: Experiment, count: int) -> Workload:
    """The experiment's model, on `count` of its examples."""
    model, network = experiment.model, experiment.model.network
    if not isinstance(network, FlaxNetwork) or experiment.options.examples is None:
        raise gp.InputError(
            "The benchmark needs a model that runs in Flax and examples, or --random-weights."
        )
    examples = gp.read_examples(experiment.options.examples, experiment.concept)
    examples = subsample_rows(examples, count, np.random.default_rng(experiment.options.seed))
    sequences, _ = model.tokenizer.contexts([example.context for example in examples])
    load_torch = functools.partial(load_torch_model, model)
    return Workload(model.name, load_torch, network, experiment.head, sequences)


def random(count: int) -> Workload:
    """Random weights of gpt2-large's shape, on random tokens with lengths like Linzen's."""
    config = transformers.GPT2Config(n_embd=1280, n_layer=36, n_head=20)
    width, size = config.n_embd, config.vocab_size
    matrices = {"wte": (size, width), "wpe": (config.n_positions, width)}
    layer = {"attn.c_attn": (1, 3), "attn.c_proj": (1, 1), "mlp.c_fc": (1, 4), "mlp.c_proj": (4, 1)}
    norms = ["ln_f"]
    for index in range(config.n_layer):
        matrices |= {f"h.{index}.{key}": (m * width, n * width) for key, (m, n) in layer.items()}
        norms += [f"h.{index}.ln_1", f"h.{index}.ln_2"]

    def draw(seed: int, shape: tuple[int, ...]) -> np.ndarray:
        return 0.02 * np.random.default_rng(seed).standard_normal(shape, np.float32)

    tensors = {}
    for seed, (key, shape) in enumerate(matrices.items()):
        tensors[f"{key}.weight"] = functools.partial(draw, seed, shape)
        tensors[f"{key}.bias"] = functools.partial(np.zeros, shape[1], np.float32)
    for key in norms:
        tensors[f"{key}.weight"] = functools.partial(np.ones, width, np.float32)
        tensors[f"{key}.bias"] = functools.partial(np.zeros, width, np.float32)

    name, generator = "random weights of gpt2-large's shape", np.random.default_rng(0)
    family, architecture = describe(config)
    network = FlaxNetwork(architecture, Weights(family, architecture, tensors, name), "float32")
    values = np.where(np.arange(size) < 800, np.arange(size) % 2, -1)
    head = gp.Head.from_arrays(network.output_layer[0], generator.permutation(values))
    sequences = [
        generator.integers(size, size=n).tolist() for n in generator.integers(3, 21, count)
    ]

    def load_torch() -> Any:
        import torch

        model = transformers.GPT2LMHeadModel(config)
        wanted = model.transformer.state_dict()
        model.transformer.load_state_dict({key: torch.tensor(tensors[key]()) for key in wanted})
        return _prepare_for_inference(model)

    return Workload(name, load_torch, network, head, sequences)
