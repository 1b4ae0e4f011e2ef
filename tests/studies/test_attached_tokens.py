"""Which tokens `attach` edits: the same ones, however the model is called."""

import contextlib
import copy
import dataclasses
import functools
import re
from pathlib import Path

import peft
import pytest
import torch
import transformers

import geoprobe as gp
from geoprobe.core.origin import Origin
from tests import reference, tiny

PROMPT = torch.tensor([[0, 5, 9, 5, 9, 17, 5, 9]])  # with repeats, for prompt lookup to guess
SUBSPACE = reference.problem(0, d=32, rank=2, oblique=True)[0]
CLOSE = {"atol": 2e-4, "rtol": 2e-4}
GREEDY = {"max_new_tokens": 5, "output_logits": True, "return_dict_in_generate": True}
GENERATION_MODES = [
    {},
    {"use_cache": False},
    {"prompt_lookup_num_tokens": 3},
    {"prefill_chunk_size": 2},
]
GENERATION_MODES += [
    {"cache_implementation": "static", "prefill_chunk_size": size} for size in (None, 3)
]


def create_subspace(layer, opening_length=None):
    return dataclasses.replace(SUBSPACE, origin=Origin(layer=layer, opening_length=opening_length))


def create_model(kind, **options):
    return tiny.random_model(40, kind, eos_token_id=None, pad_token_id=1, **options)


@pytest.fixture(scope="module")
def network():
    return create_model("Llama")


@contextlib.contextmanager
def erase_with_hook(module, columns):
    """Erases the subspace from a module's output at these columns of one whole pass."""
    read, write, center = (torch.tensor(array.tolist()) for array in SUBSPACE.arrays().values())

    def erase(_module, _inputs, output):
        states = output.clone()
        states[:, columns] -= (output[:, columns] - center) @ read @ write.T
        return states

    with module.register_forward_hook(erase):
        yield


def site_of(network, layer):
    return network.model.norm if layer is None else network.model.layers[layer]


def cache_of_first_two(network):
    cache = transformers.DynamicCache(config=network.config)
    network.generate(PROMPT[:, :2], cache=cache, max_new_tokens=1)
    return cache


@torch.no_grad()
@pytest.mark.parametrize("layer", [0, None])
@pytest.mark.parametrize(
    ("opening_length", "positions", "columns"),
    [
        (0, None, slice(1, None)),
        (3, None, slice(3, None)),
        (1, [0, 7, 9], [0, 7, 9]),
        (1, [-3, -1], [5, *range(7, 13)]),
        (1, [0, 0, 1, 0, 0, 0, 0, 1], [2, 7]),
    ],
)
def test_however_generate_cuts_its_passes(network, layer, opening_length, positions, columns):
    # Negative indices and masks belong to one prompt, and a cache comes from another.
    passes_a_cache = positions in (None, columns)
    for generation_mode in GENERATION_MODES + [None] * passes_a_cache:
        with gp.attach(network, create_subspace(layer, opening_length), positions=positions):
            options = (
                {"cache": cache_of_first_two(network)}
                if generation_mode is None
                else generation_mode
            )
            made = network.generate(PROMPT, **GREEDY, **options)
        with erase_with_hook(site_of(network, layer), columns):
            expected = network(made.sequences).logits[0, 7:-1]
        torch.testing.assert_close(torch.cat(made.logits), expected, **CLOSE)
    assert not torch.allclose(expected, network(made.sequences).logits[0, 7:-1], atol=1e-2)
    assert "generate" not in vars(network)


@torch.no_grad()
@pytest.mark.parametrize("positions", [None, [1, -2]])
@pytest.mark.parametrize("kind", ["Llama", "Mistral", "Gemma2"])
def test_left_padding_and_beams_change_nothing(kind, positions):
    """Mistral's window is shorter than the text, and Gemma 2 has a mask for each kind of layer."""
    network = create_model(kind, **tiny.FAMILIES[kind])
    mask = torch.tensor([[1] * 8, [0] * 3 + [1] * 5])
    batch = {"input_ids": PROMPT.repeat(2, 1), "attention_mask": mask}
    beams = {"num_beams": 2, "output_scores": True}
    with gp.attach(network, create_subspace(0, 2), positions=positions):
        alone = network.generate(PROMPT[:, 3:], **GREEDY).logits
        for generation_mode in ({}, {"cache_implementation": "static"}, {"prefill_chunk_size": 2}):
            padded = network.generate(**batch, **GREEDY, **generation_mode).logits
            torch.testing.assert_close(torch.stack(padded)[:, 1], torch.cat(alone), **CLOSE)
        together = network.generate(**batch, **GREEDY, **beams)
        uncached = network.generate(PROMPT[:, 3:], **GREEDY, **beams, use_cache=False)
    torch.testing.assert_close(together.sequences_scores[1:], uncached.sequences_scores, **CLOSE)


@torch.no_grad()
@pytest.mark.parametrize("kind", ["mamba", "rwkv", "bloom", "recurrent_gemma"])
def test_models_with_other_caches_or_without_position_ids(kind):
    sizes = {"vocab_size": 40, "hidden_size": 32, "num_hidden_layers": 3, "eos_token_id": None}
    sizes |= {"intermediate_size": 48, "num_attention_heads": 4}
    network = tiny.randomised(transformers.AutoConfig.for_model(kind, pad_token_id=1, **sizes))
    for prompt, opening_length in ((PROMPT, 1), (PROMPT[:, :2], 4)):
        with gp.attach(network, create_subspace(None, opening_length)):
            made = network.generate(prompt, **GREEDY)
            whole = network(made.sequences).logits[0, prompt.shape[1] - 1 : -1]
        torch.testing.assert_close(torch.cat(made.logits), whole, atol=2e-3, rtol=2e-3)


@pytest.mark.parametrize("layer", [0, None])
def test_continuous_batching_writes_what_generate_does(layer):
    network, prompts = create_model("Llama"), [PROMPT[0].tolist(), PROMPT[0, 3:].tolist()]
    network.set_attn_implementation("sdpa")
    options = {
        "generation_config": transformers.GenerationConfig(max_new_tokens=8, eos_token_id=-1),
        "continuous_batching_config": transformers.ContinuousBatchingConfig(
            num_blocks=8, max_batch_tokens=32
        ),
    }
    with gp.attach(network, create_subspace(layer, 2)):
        together = network.generate_batch(prompts, progress_bar=False, **options).values()
        alone = [network.generate(torch.tensor([each]), max_new_tokens=8) for each in prompts]
    assert [each.generated_tokens for each in together] == [each[0, -8:].tolist() for each in alone]
    packed = {"position_ids": torch.arange(8)[None], "cu_seq_lens_q": torch.tensor([0, 8])}
    attached = gp.attach(network, create_subspace(layer), positions=-1)
    with pytest.raises(gp.InputError, match="one text a row"), attached:
        network(PROMPT, **packed)


def find_changed_tokens(model, subspace, call):
    """The rows and columns at which the edit changes what `call` returns."""
    with gp.attach(model, subspace):
        edited = call()
    return (edited != call()).any(-1).nonzero().tolist()


@pytest.mark.quick
@pytest.mark.parametrize("kind", ["Llama", "GPT2"])
def test_direct_calls_leave_the_opening_alone(kind):
    network = create_model(kind)
    body, mask = network.base_model, torch.tensor([[1, 1, 1, 1], [0, 1, 1, 1]])
    inputs = {"input_ids": PROMPT[:, :4].repeat(2, 1), "attention_mask": mask}
    for model, layer, call in (
        (network, 1, lambda: network.forward(**inputs).logits),
        (network, None, lambda: network.forward(**inputs).logits),
        (network, None, lambda: network.lm_head(body.forward(**inputs)[0])),
        (body, 1, lambda: body.forward(**inputs)[0]),
    ):
        assert find_changed_tokens(model, create_subspace(layer, 2), call) == [
            [0, 2],
            [0, 3],
            [1, 3],
        ]

    def cached_step():
        cache = body.forward(PROMPT[:, :1], use_cache=True).cache
        return body.forward(PROMPT[:, 1:3], cache=cache)[0]

    assert find_changed_tokens(body, create_subspace(1, 2), cached_step) == [[0, 1]]


@pytest.mark.quick
def test_logits_of_picked_tokens_and_packed_texts(network):
    final, kept = create_subspace(None), torch.tensor([3, 0, 5])
    packed = {"position_ids": torch.tensor([[0, 1, 0, 1]]), "use_cache": False}
    for call, expected in (
        (lambda: network.forward(PROMPT, logits_to_keep=kept).logits, [[0, 0], [0, 2]]),
        (lambda: network.lm_head(network.model(PROMPT)[0][:, -1]), [[0]]),
        (lambda: network(PROMPT[:, :4], **packed).logits, [[0, 1], [0, 3]]),
    ):
        assert find_changed_tokens(network, final, call) == expected
    with pytest.warns(gp.Notice, match="No token came after"), gp.attach(network, final):
        network(PROMPT[:, :1])


@pytest.mark.quick
def test_a_masked_model_keeps_its_first_token():
    sizes = {"hidden_size": 32, "num_hidden_layers": 2, "num_attention_heads": 4}
    config = transformers.BertConfig(vocab_size=40, intermediate_size=48, **sizes)
    network = transformers.BertForMaskedLM(config).eval()
    for layer in (1, None):
        changed = find_changed_tokens(
            network, create_subspace(layer), lambda: network(PROMPT[:, :3]).logits
        )
        assert changed == [[0, 1], [0, 2]]


@torch.no_grad()
@pytest.mark.filterwarnings("ignore:Position ids")
@pytest.mark.parametrize("kind", [peft.PromptTuningConfig, peft.PrefixTuningConfig])
def test_virtual_tokens_come_before_the_opening(network, kind):
    config = kind(task_type="CAUSAL_LM", num_virtual_tokens=3)
    wrapped = peft.get_peft_model(copy.deepcopy(network), config).eval()
    subspace = create_subspace(1, 6)

    def last_eight():
        return wrapped(PROMPT).logits[:, -8:]

    assert find_changed_tokens(wrapped, subspace, last_eight) == [[0, 6], [0, 7]]
    with wrapped.disable_adapter():
        assert find_changed_tokens(wrapped, subspace, last_eight) == [[0, 6], [0, 7]]
    with gp.attach(wrapped, create_subspace(0)):
        made = wrapped.generate(input_ids=PROMPT, attention_mask=torch.ones_like(PROMPT), **GREEDY)
        whole = wrapped(made.sequences).logits[0, -6:-1]
    torch.testing.assert_close(torch.cat(made.logits), whole, **CLOSE)


@pytest.mark.filterwarnings("ignore::FutureWarning")
@pytest.mark.parametrize("reentrant", [False, True])
def test_checkpointing_repeats_each_pass_with_its_own_tokens(network, reentrant, monkeypatch):
    """Earlier versions of transformers 5 repeat a block with its hooks, as is done here."""

    def call(block, states, **options):
        with_hooks = functools.partial(torch.nn.Module.__call__, block, **options)
        return torch.utils.checkpoint.checkpoint(with_hooks, states, use_reentrant=reentrant)

    gradients = []
    for checkpointed in (False, True):
        model = copy.deepcopy(network).train()
        if checkpointed:
            model.gradient_checkpointing_enable({"use_reentrant": reentrant})
            monkeypatch.setattr(type(model.model.layers[0]), "__call__", call)
        with gp.attach(model, create_subspace(0)):
            masks = (torch.arange(8)[None] >= padding for padding in (0, 3))
            outputs = [model(PROMPT, attention_mask=mask, use_cache=False) for mask in masks]
            sum(output.logits[:, -1].sum() for output in outputs).backward()
        gradients.append(model.model.embed_tokens.weight.grad)
    torch.testing.assert_close(*gradients)


@pytest.mark.filterwarnings("ignore::geoprobe.Notice")
def test_the_methods_are_given_back_in_whatever_order_edits_end(network):
    with contextlib.ExitStack() as second:
        with gp.attach(network, create_subspace(0), positions=-1):
            second.enter_context(gp.attach(network, create_subspace(1), positions=-1))
        assert "generate" in vars(network)
    assert {"generate", "forward"}.isdisjoint([*vars(network), *vars(network.model)])


def test_a_replica_runs_on_its_own_weights(network):
    """It is made as `DataParallel` makes one for another device."""
    with gp.attach(network, create_subspace(0)):
        replica = network.model._replicate_for_data_parallel()
        replica.norm = torch.nn.Identity()
        unnormed, normed = replica(PROMPT)[0], network.model(PROMPT)[0]
    torch.testing.assert_close(network.model.norm(unnormed), normed)


def test_the_recipe_for_other_tools_erases_as_attach_does(network, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    page = (Path(__file__).parents[2] / "docs/torch.md").read_text()
    for opening_length in (None, 0, 3):
        subspace, recipe = create_subspace(0, opening_length), {}
        gp.save_subspace("subspace.safetensors", subspace, overwrite=True)
        exec(re.search(r"```py\n(.*?)```", page, re.S)[1], recipe)
        erase = recipe["erase"]
        with network.model.layers[0].register_forward_hook(lambda *a, erase=erase: erase(a[2])):
            expected = network(PROMPT).logits
        with gp.attach(network, subspace):
            torch.testing.assert_close(network(PROMPT).logits, expected, **CLOSE)


def test_blocks_with_several_streams_are_refused():
    options = {"vocab_size_per_layer_input": 40, "hidden_size_per_layer_input": 4}
    options |= {"num_hidden_layers": 4, "num_kv_shared_layers": 2, "laurel_rank": 4}
    options |= {"layer_types": ["sliding_attention", "full_attention"] * 2}
    options |= {"activation_sparsity_pattern": [0.0] * 4}
    network = tiny.random_model(40, "Gemma3nText", **options)
    for positions in (None, [3], -1):
        attached = gp.attach(network, create_subspace(0), positions=positions)
        with pytest.raises(gp.InputError, match="not one stream"), attached:
            network(PROMPT)
    with gp.attach(network, create_subspace(None), positions=[3]):
        edited = network(PROMPT, cache=transformers.DynamicCache(config=network.config)).logits
    assert (edited != network(PROMPT).logits).any(-1).nonzero().tolist() == [[0, 3]]
