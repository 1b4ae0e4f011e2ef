import contextlib
import copy
import dataclasses
from pathlib import Path

import numpy as np
import peft
import pytest
import safetensors.numpy
import torch
import transformers

import geoprobe as gp
from geoprobe.core.origin import Origin
from geoprobe.core.place import Place
from geoprobe.models.model import Batch
from tests import reference, tiny

TOKENS = torch.tensor([[0, 5, 9, 17, 3, 8, 21]])
STORED = Path(__file__).parent.parent / "results"
OLD_CONTRAST = STORED / "contrast-format-1"


def create_subspace(layer):
    subspace = reference.problem(0, d=32, rank=2, oblique=True)[0]
    return dataclasses.replace(subspace, origin=Origin(layer=layer))


def hooks(model):
    return sum(len(m._forward_hooks) + len(m._forward_pre_hooks) for m in model.modules())


@pytest.fixture(scope="module")
def network():
    return tiny.random_model(40, "Llama")


@pytest.mark.parametrize("kind", tiny.UNLIKE)
def test_the_logits_are_those_of_our_own_path(kind, tmp_path):
    theirs = tiny.random_model(len(tiny.save_tokenizer(tmp_path)), kind, **tiny.FAMILIES[kind])
    theirs.save_pretrained(tmp_path)
    model, after_first = gp.load_model(tmp_path), np.arange(7)[None] > 0
    batch = Batch(TOKENS.numpy(), np.ones((1, 7), bool), np.array([6]), after_first)
    for layer in (0, 1, None):
        subspace = create_subspace(layer)
        edits = {Place.of(layer): lambda h, s=subspace: h.at[:, 1:].set(s.erase(h)[:, 1:])}
        with gp.attach(theirs, subspace), torch.no_grad():
            result = theirs(TOKENS).logits[0]
        np.testing.assert_allclose(
            result, gp.forward(model, batch, edits, logits="all").logits[0], atol=2e-3
        )
        assert (result - theirs(TOKENS).logits[0]).abs().max() > 0.05


@pytest.mark.parametrize("layer", [0, None])
@pytest.mark.parametrize("positions", [None, [2, 8], torch.arange(7)[None] == 2])
def test_generate_with_a_cache_equals_whole_passes(network, layer, positions):
    options = {"max_new_tokens": 4, "min_new_tokens": 4, "output_logits": True}
    positions = positions if layer == 0 or positions is None else [6, 8]
    with gp.attach(network, create_subspace(layer), positions=positions), torch.no_grad():
        made = network.generate(TOKENS, return_dict_in_generate=True, **options)
        whole = network(made.sequences).logits[0, 6:-1]
    torch.testing.assert_close(torch.cat(made.logits), whole, atol=1e-4, rtol=1e-4)
    assert not torch.allclose(whole, network(made.sequences).logits[0, 6:-1], atol=1e-3)


@pytest.mark.quick
@pytest.mark.parametrize("kind", ["Llama", "OPT"])
def test_positions_skip_padding(kind):
    network = tiny.random_model(
        40, kind, **{"word_embed_proj_dim": 32, "ffn_dim": 8} if kind == "OPT" else {}
    )
    mask = torch.tensor([[1, 1, 1, 1, 1, 0, 0], [0, 0, 1, 1, 1, 1, 1]])
    inputs = {"input_ids": TOKENS.repeat(2, 1), "attention_mask": mask}
    with gp.attach(network, create_subspace(None), positions=[1, -1]):
        edited = network(**inputs).logits
    changed = (edited != network(**inputs).logits).any(-1)
    assert changed.nonzero().tolist() == [[0, 1], [0, 4], [1, 3], [1, 6]]
    with (
        pytest.warns(gp.Notice, match="nothing"),
        gp.attach(network, create_subspace(0), positions=50),
    ):
        network(TOKENS)


@pytest.mark.quick
def test_bfloat16_and_gradients_and_no_hook_after_an_error():
    network, subspace = tiny.random_model(40, "GPT2").bfloat16(), create_subspace(0)
    network(TOKENS, output_hidden_states=True)  # transformers adds hooks of its own for these
    before = hooks(network)
    with pytest.raises(ZeroDivisionError), gp.attach(network, subspace):
        with torch.inference_mode():
            network(TOKENS)
        output = network(TOKENS, output_hidden_states=True)
        output.logits.sum().backward()
        raise ZeroDivisionError
    assert output.logits.dtype == torch.bfloat16 and hooks(network) == before
    assert network.transformer.wpe.weight.grad.abs().max() > 0
    assert np.abs(subspace.coordinates(output.hidden_states[1][:, 1:].float())).max() < 0.1


def compute_logits(model, layer, positions=None):
    with gp.attach(model, create_subspace(layer), positions=positions), torch.no_grad():
        return model(TOKENS).logits


@pytest.mark.parametrize("way", ["whole", "forward", "blocks", "blocks in place"])
def test_a_compiled_model_is_edited_inside_the_block_and_only_there(network, way):
    model, runs = copy.deepcopy(network), []

    def backend(graph, _inputs):
        return lambda *inputs: runs.append(graph) or graph(*inputs)

    if way == "whole":
        model = torch.compile(model, backend=backend)
    elif way == "forward":
        model.forward = torch.compile(model.forward, backend=backend)
    elif way == "blocks":
        model.model.layers[0] = torch.compile(model.model.layers[0], backend=backend)
    else:
        model.model.layers[0].compile(backend=backend)
    with torch.no_grad():
        baseline = model(TOKENS).logits
        for layer, positions in ((0, None), (0, [2]), (None, [2])):
            edited = compute_logits(model, layer, positions)
            assert torch.equal(edited, compute_logits(network, layer, positions))
            assert not torch.allclose(edited, baseline)
        runs.clear()
        assert torch.equal(model(TOKENS).logits, baseline) and runs


@pytest.mark.filterwarnings("ignore::geoprobe.Notice")
def test_compiling_returns_when_the_last_of_two_overlapping_edits_ends(network):
    compiling = torch.compile(lambda x: x + torch.compiler.is_compiling(), backend="eager")
    with contextlib.ExitStack() as second:
        with gp.attach(network, create_subspace(0)):
            second.enter_context(gp.attach(network, create_subspace(1)))
        assert compiling(torch.zeros(1)) == 0
    assert compiling(torch.zeros(1)) == 1


@pytest.mark.quick
def test_a_mask_is_a_mask_whatever_its_type(network):
    expected, flags = compute_logits(network, 0, [2, 5]), [0, 0, 1, 0, 0, 1, 0]
    row = torch.tensor(flags)
    for mask in (flags, [flags], row, row.bool(), row[None].byte(), row[None].bfloat16()):
        assert torch.equal(compute_logits(network, 0, mask), expected)
    first_two = compute_logits(network, 0, [True, True])
    assert torch.equal(compute_logits(network, 0, [0, 1]), first_two)
    for wrong, expected_message in (
        (flags[1:], "for 6 tokens"),
        ([[1]], "for 1 token"),
        ([[2]], "indices"),
    ):
        with pytest.raises(gp.InputError, match=expected_message):
            compute_logits(network, 0, wrong)


@pytest.mark.quick
def test_what_was_asked_and_not_done_is_said(network):
    for positions, run, messages in (
        ([2, 50], lambda: network(TOKENS), r"positions \[50\]"),
        ([0] * 7, lambda: network(TOKENS), "nothing was changed"),
        ([0, 1], lambda: network(TOKENS[:, :2]), "read as the indices"),
        (None, lambda: network.model(TOKENS), "output embedding never ran"),
    ):
        attached = gp.attach(network, create_subspace(None), positions=positions)
        with pytest.warns(gp.Notice, match=messages), attached:
            run()
    attached = gp.attach(network, create_subspace(None), positions=2)
    with pytest.raises(gp.InputError, match="call the model itself"), attached:
        network.lm_head(torch.ones(32))
    forward = network.model.forward  # taken before the block, so its calls are not seen
    attached = gp.attach(network, create_subspace(0))
    with pytest.raises(gp.InputError, match="call the model itself"), attached:
        forward(TOKENS)


def with_lora(model, task, *modules, **options):
    config = peft.LoraConfig(
        task_type=task, target_modules=["q_proj", *modules], init_lora_weights=False, **options
    )
    return peft.get_peft_model(copy.deepcopy(model), config).eval()


@pytest.mark.parametrize(
    ("modules", "options"), [(["lm_head"], {}), ([], {"modules_to_save": ["lm_head"]})]
)
def test_a_peft_model_is_edited_as_its_merged_weights_are(network, modules, options):
    wrapped = with_lora(network, "CAUSAL_LM", *modules, **options)
    merged = copy.deepcopy(wrapped).merge_and_unload()
    for layer, positions in ((0, None), (0, [2, -1]), (None, [2, -1])):
        result = []
        for model in (wrapped, merged):
            with gp.attach(model, create_subspace(layer), positions=positions):
                made = model.generate(input_ids=TOKENS, max_new_tokens=3)
                result.append(model(made).logits)
        torch.testing.assert_close(*result, atol=1e-4, rtol=1e-4)
        assert not torch.allclose(result[1], merged(made).logits, atol=1e-2)
    with gp.attach(wrapped, create_subspace(None), positions=2):
        picked = wrapped(TOKENS, logits_to_keep=torch.tensor([2, 5])).logits
        torch.testing.assert_close(picked, wrapped(TOKENS).logits[:, [2, 5]], atol=1e-4, rtol=1e-4)


def test_peft_around_a_model_without_a_head(network):
    wrapped = with_lora(network.model, "FEATURE_EXTRACTION")
    with gp.attach(wrapped, create_subspace(1), positions=2):
        edited = wrapped(TOKENS).last_hidden_state
    assert (edited != wrapped(TOKENS).last_hidden_state).any(-1).nonzero().tolist() == [[0, 2]]


@pytest.mark.parametrize("kind", [peft.PromptTuningConfig, peft.PrefixTuningConfig])
def test_virtual_tokens_allow_only_positions_from_the_end(network, kind):
    config = kind(task_type="CAUSAL_LM", num_virtual_tokens=3)
    wrapped = peft.get_peft_model(copy.deepcopy(network), config).eval()
    changed = (compute_logits(wrapped, None, -2) != wrapped(TOKENS).logits).any(-1)[0]
    assert changed.flip(0).nonzero().tolist() == [[1]]
    with pytest.raises(gp.InputError, match="virtual tokens"):
        gp.attach(wrapped, create_subspace(0), positions=2)


def test_a_run_sets_the_value(tiny_folder, tiny_run, saved_run):
    network = transformers.AutoModelForCausalLM.from_pretrained(tiny_folder)
    tokenizer = transformers.AutoTokenizer.from_pretrained(tiny_folder)
    prompt = tokenizer(tiny.EOS + "The old cat near the door", return_tensors="pt")
    for index, value in enumerate(("sg", "pl")):
        with gp.attach(network, tiny_run, value=value):
            word = tokenizer.decode(network.generate(**prompt, max_new_tokens=1)[0, -1])
        assert tiny_run.concept.words[word.strip()] == index
    with gp.attach(network, saved_run / "subspaces/causal.safetensors"):
        from_file = network(**prompt).logits
    with gp.attach(network, tiny_run):
        assert torch.equal(network(**prompt).logits, from_file)


@pytest.fixture(scope="module")
def vectors(tmp_path_factory):
    """The files of one contrast's vector, as the first release with exports wrote them, and now."""
    directory, contrast = tmp_path_factory.mktemp("vectors"), gp.load_contrast(OLD_CONTRAST)
    for suffix in ("gguf", "safetensors"):
        contrast.export(directory / f"many.{suffix}", "many")
    return [*sorted((STORED / "vector-format-1").iterdir()), *sorted(directory.iterdir())]


@torch.no_grad()
def test_an_exported_vector_is_added_after_the_opening(vectors):
    network = tiny.random_model(40, "GPT2")
    for file in vectors:
        shift = safetensors.numpy.load_file(file.with_suffix(".safetensors"))["direction.1"]
        added = -2 * torch.tensor(shift) * (torch.arange(7) > 0)[:, None]
        with network.transformer.h[1].register_forward_hook(lambda *a, added=added: a[2] + added):
            expected = network(TOKENS).logits
        with gp.attach(network, file, strength=-2):
            torch.testing.assert_close(network(TOKENS).logits, expected)
        assert not torch.allclose(expected, network(TOKENS).logits, atol=1e-3)
    for file, options, expected_message in (
        (vectors[2], {"value": "one"}, "choose from many"),
        (vectors[0], {"value": "many"}, "leave value out"),
        (vectors[3], {"method": "pca"}, "pass the contrast"),
    ):
        with pytest.raises(gp.InputError, match=expected_message):
            gp.attach(network, file, **options)


def test_a_damaged_vector_is_refused(network, vectors, tmp_path):
    for file in vectors[2:]:
        for size in (100, len(file.read_bytes()) - 40):
            (tmp_path / file.name).write_bytes(file.read_bytes()[:size])
            with pytest.raises(gp.InputError, match="damaged"):
                gp.attach(network, tmp_path / file.name)


def test_another_architecture_is_refused(network, tiny_run, saved_run, vectors):
    deeper, other_weights = (tiny.random_model(40, "GPT2", num_hidden_layers=n) for n in (5, 2))
    file = saved_run / "subspaces/causal.safetensors"
    cases = [(given, {}) for given in (tiny_run, file, *vectors[2:])]
    cases += [(gp.load_contrast(OLD_CONTRAST), {"value": "many"})]
    for given, options in cases:
        gp.attach(other_weights, given, **options)
        for model, expected_message in (
            (deeper, "gpt2 with 5 layers"),
            (network, "llama with 2 layers"),
        ):
            with pytest.raises(gp.InputError, match=f"gpt2 with 2 layers.*{expected_message}"):
                gp.attach(model, given, 0, **options)
    with pytest.raises(gp.InputError, match="type gpt2.*type llama"):
        gp.attach(network, vectors[0])


@pytest.mark.quick
def test_mistakes(network):
    for call, expected_message in {
        lambda: gp.attach("gpt2", create_subspace(0)): "transformers model",
        lambda: gp.attach(
            torch.nn.ModuleList([network, network.model]), create_subspace(0)
        ): "2 models",
        lambda: gp.attach(network, np.ones(32)): "Expected a Subspace",
        lambda: gp.attach(network, create_subspace(2)): "no layer 2",
        lambda: gp.attach(network, create_subspace(0), -1): "at least 0",
        lambda: gp.attach(network, gp.Subspace.from_basis([1, 0]), 0): "width 2",
        lambda: gp.attach(network, gp.Subspace.from_basis([1] * 32)): "pass layer",
        lambda: gp.attach(network, create_subspace(0), value="pl"): "pass the run",
        lambda: gp.attach(network, create_subspace(0), strength=2): "only a contrast",
        lambda: gp.attach(
            network, create_subspace(0), positions=[0.5]
        ).__enter__(): "token indices",
    }.items():
        with pytest.raises(gp.InputError, match=expected_message):
            call()
