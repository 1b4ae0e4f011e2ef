"""The behaviour is the toy language's number: a plural verb against a singular one."""

import html
import json
import re
import shlex
import shutil

import hypothesis
import numpy as np
import pytest
import torch
import transformers
from hypothesis import strategies

import geoprobe as gp
from geoprobe.cli.main import main
from geoprobe.data.contrasts.behaviour import ContrastRow, split
from geoprobe.data.splits import text_key
from geoprobe.finders.directions import Direction
from geoprobe.models.readouts.replies import Replies
from geoprobe.scores import intervals
from geoprobe.studies.contrast.cached_model import ReplyGenerator
from geoprobe.studies.contrast.coefficient_search import MIN_BUDGET_FRACTION, find_coefficient
from geoprobe.studies.contrast.phrasings import add_phrasing_influences, cluster_phrasings
from geoprobe.studies.contrast.result import ADDITIVE_METHODS, METHODS
from geoprobe.studies.contrast.study import STUDY
from geoprobe.studies.contrast.tuning import SteeringTuner
from tests import tiny

pytestmark = pytest.mark.filterwarnings("ignore::geoprobe.Notice")

PROMPTS = sorted({context for context, *_ in tiny.sentences(80, 3)})[:60]
SPLITS = [
    [row.prompt for row in each.rows] for each in split(list(map(ContrastRow, PROMPTS)), 0, 1000)
]
UNRELATED = [f"The {adjective}" for adjective in tiny.ADJECTIVES] + ["The"]
OPTIONS = {"unrelated": UNRELATED, "budget": 0.1, "layers": [0, 1]}
QUICK = OPTIONS | {"layers": [0], "methods": ["gradient"], "samples": 0, "curve": False}


def build_rows(in_training=tiny.VERBS[:4], in_test=tiny.VERBS[2:]):
    rows = []
    for prompts, verbs in zip(SPLITS, (in_training, in_training, in_test), strict=True):
        for index, prompt in enumerate(prompts):
            one, many = verbs[index % len(verbs)]
            rows.append({"prompt": prompt, "one": f"{one} here.", "many": f"{many} here."})
    return rows


@pytest.fixture(scope="module")
def contrast(tiny_model):
    return gp.contrast(tiny_model, build_rows(), **OPTIONS)


@pytest.fixture(scope="module")
def reference(tiny_folder):
    """The log probabilities along a reply by torch, with `change` after the opening."""
    model = transformers.AutoModelForCausalLM.from_pretrained(tiny_folder).eval()

    def run(prompt, reply, layer=0, change=lambda states: states):
        def hook(_, __, output):
            return torch.cat([output[:, :1], change(output[0, 1:])[None]], 1)

        with tiny.blocks(model)[layer].register_forward_hook(hook):
            logits = model(torch.tensor([[*prompt, *reply]])).logits[0]
        return logits[len(prompt) - 1 : -1].log_softmax(-1)

    return run


def tokenize_row(model, row):
    (prompt,) = model.tokenizer.prompts([row["prompt"]])
    return prompt, model.tokenizer.plain([f" {row['one']}", f" {row['many']}"])


def sum_log_probs(reference, prompt, reply, *steering):
    return reference(prompt, reply, *steering)[range(len(reply)), reply].sum()


def build_reference_edit(contrast, row):
    """The row's intervention, written out anew."""
    _, vector, center = contrast.directions[row["method"], row["layer"], row["value"]]
    vector, center, coefficient = torch.tensor(vector), torch.tensor(center), row["dose"]
    if row["method"] not in ("do", "erasure"):
        return lambda states: states + coefficient * vector
    unit, target = (
        vector / vector.norm(),
        center + max(coefficient, 1) * vector * (row["method"] == "do"),
    )
    return lambda states: states + min(coefficient, 1) * ((target - states) @ unit)[:, None] * unit


def compute_side_effect(model, reference, half, *steering):
    prompts = sorted(UNRELATED, key=lambda prompt: text_key("0 ", prompt))
    replies = ReplyGenerator(model, [0], False, True).generate_replies(prompts, 0)
    bits = []
    for texts in list(zip(model.tokenizer.prompts(prompts), replies, strict=True))[half::2]:
        baseline, steered = reference(*texts), reference(*texts, *steering)
        bits += ((baseline.exp() * (baseline - steered)).sum(1) / np.log(2)).tolist()
    return np.mean(bits)


@torch.no_grad()
def test_every_methods_test_scores_are_those_of_a_torch_hook(tiny_model, contrast, reference):
    texts = [tokenize_row(tiny_model, row) for row in build_rows() if row["prompt"] in SPLITS[2]]

    def compute_log_probs(*steering):
        return np.array(
            [[sum_log_probs(reference, p, reply, *steering) for reply in both] for p, both in texts]
        )

    baseline = compute_log_probs()
    assert {row["method"] for row in contrast.to_rows()} == set(METHODS)
    for row in contrast.to_rows():
        steering, index = (
            (row["layer"], build_reference_edit(contrast, row)),
            contrast.values.index(row["value"]),
        )
        changes = compute_log_probs(*steering) - baseline
        shifts = changes[:, index] - changes[:, 1 - index]
        assert row["shift"] == pytest.approx(shifts.mean(), abs=2e-3)
        assert row["gain"] == pytest.approx(changes[:, index].mean(), abs=2e-3)
        assert (shifts < -1e-4).sum() <= row["wrong_way"] <= (shifts < 1e-4).sum()
        assert row["side_effect"] == pytest.approx(
            compute_side_effect(tiny_model, reference, 1, *steering), abs=1e-3
        )


def test_the_directions_are_those_of_the_training_replies(tiny_model, contrast, reference):
    added, differences = torch.zeros(32, requires_grad=True), []
    for row in (row for row in build_rows() if row["prompt"] in SPLITS[0]):
        prompt, both = tokenize_row(tiny_model, row)
        one, many = (
            sum_log_probs(reference, prompt, reply, 0, lambda h: h + added) for reply in both
        )
        (many - one).backward()
        states = []
        for reply in both:
            captured = []
            reference(prompt, reply, 0, lambda h, captured=captured: captured.append(h) or h)
            states.append(captured[0][-len(reply) :].mean(0))
        differences.append((states[1] - states[0]).detach().numpy())
    mean, rows = np.mean(differences, 0), np.array(differences)
    first = np.linalg.eigh(rows.T @ rows)[1][:, -1]
    expected = {
        "mean-difference": mean,
        "gradient": added.grad.numpy(),
        "pca": first * (first @ mean),
    }
    for method, vector in expected.items():
        vector = vector * np.linalg.norm(mean) / np.linalg.norm(vector)
        for value, sign in (("many", 1), ("one", -1)):
            actual = contrast.directions[method, 0, value].vector
            np.testing.assert_allclose(actual, sign * vector, atol=2e-3 * np.linalg.norm(mean))
    np.testing.assert_allclose(contrast.directions["do", 0, "many"].vector, mean / 2, atol=1e-4)


def test_methods_meet_at_the_budget_and_the_best_with_a_gain_is_chosen(contrast):
    for row in contrast.layers:
        assert row["side_effect"] <= 0.1
        assert row["side_effect"] >= MIN_BUDGET_FRACTION * 0.1 or (row["method"], row["dose"]) == (
            "erasure",
            1,
        )
    for value in contrast.values:
        gaining = [row for row in contrast.layers if row["value"] == value and row["gain"] > 0]
        allowed = [row for row in gaining if row["method"] in ADDITIVE_METHODS and row["layer"]]
        best = max(
            allowed, key=lambda row: row["shift"] / (3 if row["method"] == "gradient" else 1)
        )
        chosen = contrast.row_of(value)
        assert [best[key] for key in ("method", "layer")] == [chosen["method"], chosen["layer"]]
        assert chosen["chosen"] and chosen["gain"] > 0
    assert contrast.overall["chosen"]["shift_low"] > contrast.overall["random"]["shift_high"]


@pytest.mark.parametrize(
    ("in_validation", "ratio", "method"),
    [
        (tiny.VERBS[:4], 2, "mean-difference"),
        (tiny.VERBS[4:], 2, "gradient"),
        (tiny.VERBS[:4], 4, "gradient"),
    ],
    ids=["repeated phrasings", "new phrasings", "the mean difference hardly steers"],
)
def test_the_gradient_is_not_chosen_for_memorizing(
    tiny_model, monkeypatch, in_validation, ratio, method
):
    """The gradient's validation shift is set to `ratio` times the mean difference's."""
    monkeypatch.setattr(
        SteeringTuner, "compute_shift", lambda _, trial: ratio if trial.method == "gradient" else 1
    )
    rows = build_rows()
    for index, row in enumerate(row for row in rows if row["prompt"] in SPLITS[1]):
        one, many = in_validation[index % len(in_validation)]
        row.update(one=f"{one} here.", many=f"{many} here.")
    result = gp.contrast(tiny_model, rows, **QUICK | {"methods": ["gradient", "mean-difference"]})
    assert result.row_of("many")["method"] == method


@pytest.mark.parametrize(
    ("layers", "ratio", "chosen"), [(None, 1.2, 2), (None, 2, 1), ([1, 2], 1.2, 1)]
)
def test_the_last_default_layer_is_chosen_unless_another_does_clearly_better(
    tmp_path, monkeypatch, layers, ratio, chosen
):
    """The validation shift at layer 1 is set to `ratio` times that at layer 2."""
    monkeypatch.setattr(
        SteeringTuner, "compute_shift", lambda _, trial: ratio if trial.layer == 1 else 1
    )
    monkeypatch.setattr(SteeringTuner, "has_gain", lambda *_: True)
    model = gp.load_model(tiny.save_random(tmp_path, num_hidden_layers=4))
    result = gp.contrast(model, build_rows()[:8], **QUICK | {"layers": layers})
    assert (result.settings["layers"], result.row_of("many")["layer"]) == ([1, 2], chosen)
    result.settings["behaviour"]["source"] = "rows.csv"
    result.settings["unrelated"]["in_memory"] = False
    assert ("--layers=1,2" in STUDY.format_command(result)) == (layers is not None)


def test_the_test_replies_affect_no_choice(tiny_model, contrast):
    other = gp.contrast(tiny_model, build_rows(in_test=[("are", "is"), ("run", "runs")]), **OPTIONS)
    assert (other.layers, other.exports) == (contrast.layers, contrast.exports)
    assert [row["dose"] for row in other.rows] == [row["dose"] for row in contrast.rows]
    assert other.verdict.checks["effect"].passed is False
    assert other.row_of("many")["wrong_way"] == other.row_of("many")["contrasts"]


def test_a_coefficient_that_only_suppresses_is_lowered(tiny_model):
    wide = gp.contrast(tiny_model, build_rows(), **QUICK | {"budget": 3.0})
    for at_budget in wide.layers:
        chosen = wide.row_of(at_budget["value"])
        assert at_budget["gain"] < 0 < chosen["gain"] and chosen["dose"] < at_budget["dose"]
    assert max(row["side_effect"] for row in wide.exports) < 2


@hypothesis.given(*(strategies.floats(*ends) for ends in [(1e-3, 1e2), (0.7, 4), (0.01, 100)]))
def test_the_coefficient_is_just_within_the_budget(scale, power, initial):
    def compute_kl(coefficient):
        return 5 * np.tanh((coefficient / scale) ** power)

    assert (
        MIN_BUDGET_FRACTION * 0.2
        <= compute_kl(find_coefficient(compute_kl, 0.2, initial, 1000.0))
        <= 0.2
    )
    assert find_coefficient(compute_kl, 6.0, initial, maximum=50.0) == 50


def test_a_real_behaviour_is_supported(contrast):
    assert contrast.verdict.outcome == "supported", contrast.verdict.reasons


def test_a_strength_that_lowers_both_replies_fails_the_effect_check(tiny_model, monkeypatch):
    monkeypatch.setattr(
        SteeringTuner, "has_gain", lambda *_: True
    )  # so the strength is not lowered
    verdict = gp.contrast(tiny_model, build_rows(), **QUICK | {"budget": 3.0}, cache=False).verdict
    check = verdict.checks["effect"]
    assert check.passed is False and "only suppresses" in check.text


def test_shuffled_replies_do_not_beat_the_null(tiny_model):
    flips = np.random.default_rng(0).integers(2, size=len(PROMPTS))
    rows = [
        row | {"one": row["many"], "many": row["one"]} if flip else row
        for row, flip in zip(build_rows(), flips, strict=True)
    ]
    verdict = gp.contrast(tiny_model, rows, **QUICK).verdict
    assert (verdict.outcome, verdict.checks["null"].passed) == ("not supported", False)


@pytest.mark.parametrize(
    ("in_test", "passed"),
    [([*tiny.VERBS[:4], ("walks", "sings"), ("sings", "walks")], False), (tiny.VERBS[:4], None)],
    ids=["the new words do not differ in number", "no word is new"],
)
def test_a_direction_must_reach_new_words(tiny_model, in_test, passed):
    checks = gp.contrast(tiny_model, build_rows(in_test=in_test), **QUICK).verdict.checks
    assert [check.passed for check in checks.values()] == [True, True, passed], checks


def test_few_rows_three_values_and_a_full_window(tiny_model):
    rows = [row | {"long": "sing " * 99} for row in build_rows()[:8]]
    with pytest.warns(gp.Notice, match="do not fit the model's window"):
        result = gp.contrast(tiny_model, rows, values=["one", "many", "long"], **QUICK)
    assert result.values == ["one", "many", "long"] and result.verdict.outcome == "not enough data"
    assert "(no interval)" in repr(result)


def test_statements_and_personas(tiny_model):
    rows = [
        {"statement": f"The {adjective} {noun}{'s' * many} near the door", "label": many}
        for adjective in tiny.ADJECTIVES
        for noun in tiny.NOUNS
        for many in (0, 1)
    ]
    assert gp.contrast(tiny_model, rows, **QUICK).row_of("1")["shift_low"] > 0
    rows = [
        {"positive": f"The {adjective} cats {place}", "negative": f"The {adjective} cat {place}"}
        for adjective in tiny.ADJECTIVES
        for place in tiny.PLACES
    ]
    result = gp.contrast(tiny_model, rows, **QUICK | {"methods": ["mean-difference"], "layers": 1})
    plural, singular = (reply.split()[0] for reply in result.example["replies"])
    assert plural in dict(tiny.VERBS).values() and singular in dict(tiny.VERBS)
    assert result.row_of("positive")["shift_low"] > 0


def load_with_template(tiny_folder, tmp_path, template):
    tokenizer = transformers.AutoTokenizer.from_pretrained(tiny_folder)
    tokenizer.chat_template = template
    tokenizer.save_pretrained(shutil.copytree(tiny_folder, tmp_path / "chat"))
    return gp.load_model(tmp_path / "chat")


def test_a_chat_model_gets_its_template_unless_told_not_to(tiny_model, tiny_folder, tmp_path):
    template = "{{ bos_token }}The{% for m in messages %} {{ m.content }}{% endfor %}"
    model = load_with_template(tiny_folder, tmp_path, template)
    rows = [row | {"prompt": row["prompt"].removeprefix("The ")} for row in build_rows()]
    generator = ReplyGenerator(model, [0], chat=True, cache=False)
    prompt, replies = tokenize_row(model, build_rows()[0])
    assert generator.tokenize_prompts([rows[0]["prompt"]]) == [prompt]
    assert (
        generator.tokenize_replies(rows[0]["prompt"], [rows[0]["one"], rows[0]["many"]]) == replies
    )
    chats = [row | {"prompt": [{"role": "user", "content": row["prompt"]}]} for row in rows]
    wrapped = gp.contrast(model, rows, **QUICK)
    assert gp.contrast(model, chats, **QUICK).to_rows() == wrapped.to_rows()
    raw = gp.contrast(model, rows, chat=False, **QUICK)
    assert raw.to_rows() == gp.contrast(tiny_model, rows, **QUICK).to_rows() != wrapped.to_rows()
    assert (wrapped.settings["chat"], raw.settings["chat"]) == (True, False)


@pytest.mark.parametrize(
    ("row", "is_chat"),
    [
        ({"prompt": "The N cat", "one": "is", "many": "are"}, True),
        ({"prompt": "The N cat <reply>", "one": "is", "many": "are"}, False),
        ({"positive": "The N cat is", "negative": "The N cats are"}, False),
        ({"positive": "The N cat by the river", "negative": "The N cats by the river"}, False),
    ],
    ids=["plain prompts", "in the template already", "statements", "personas over shared text"],
)
def test_only_prompts_that_need_the_template_get_it(tiny_folder, tmp_path, row, is_chat):
    model = load_with_template(tiny_folder, tmp_path, "{{ messages[0].content }} <reply>")
    rows = [{key: cell.replace("N", word) for key, cell in row.items()} for word in tiny.ADJECTIVES]
    assert gp.contrast(model, rows, **QUICK).settings["chat"] is is_chat


@torch.no_grad()
@pytest.mark.parametrize("method", ["gradient", "do"])
def test_steering_samples_from_the_model_that_was_measured(tiny_model, contrast, reference, method):
    row, options = contrast.row_of("many", method), {"max_tokens": 6, "top_p": 1e-6}
    (text,) = gp.steer(
        tiny_model, contrast, "many", "The old", method=method, strength=3, **options
    )
    (prompt,), (reply,) = (
        tiny_model.tokenizer.prompts(["The old"]),
        tiny_model.tokenizer.plain([text.text]),
    )
    change = build_reference_edit(contrast, row | {"dose": 3 * row["dose"]})
    assert reference(prompt, reply, row["layer"], change).argmax(1).tolist() == reply
    assert text.nats == pytest.approx(
        -sum_log_probs(reference, prompt, reply).item() / len(reply), abs=1e-3
    )
    (baseline,) = gp.steer(tiny_model, contrast, None, "The old", **options)
    assert (
        gp.steer(tiny_model, contrast, "many", "The old", method=method, strength=0, **options)[
            0
        ].text
        == baseline.text
        != text.text
    )


@torch.no_grad()
@pytest.mark.filterwarnings("error::geoprobe.Notice")
@pytest.mark.parametrize(("method", "strength"), [(None, 1), ("do", 0.1), ("do", 3), ("pca", -2)])
def test_attach_steers_a_torch_model_as_flax_does(
    tiny_model, tiny_folder, contrast, method, strength
):
    network = transformers.AutoModelForCausalLM.from_pretrained(tiny_folder)
    (prompt,) = tiny_model.tokenizer.prompts(["The old"])
    options = {"max_new_tokens": 4, "output_logits": True, "return_dict_in_generate": True}
    with gp.attach(network, contrast, value="many", method=method, strength=strength):
        output = network.generate(torch.tensor([prompt]), **options)
        whole = network(output.sequences[:, :-1]).logits[0, len(prompt) - 1 :]
    reply = output.sequences[0, len(prompt) :].tolist()
    replies = Replies(tiny_model, [prompt], [reply], [0, 1])
    changes = replies.compute_log_prob_deltas(*contrast.build_edit("many", strength, method))
    assert np.abs(changes).max() > 2e-3
    for logits in (torch.cat(output.logits), whole):
        log_probabilities = logits.log_softmax(1)[range(4), reply]
        np.testing.assert_allclose(
            log_probabilities, replies.baseline_log_probs + changes, atol=2e-4
        )
    with pytest.raises(gp.InputError, match="choose from one, many"):
        gp.attach(network, contrast)


@torch.no_grad()
@pytest.mark.parametrize("opening", [None, "", f"{tiny.EOS}The old"])
def test_the_scores_steer_attach_and_exports_make_one_edit(tmp_path, opening):
    """Layer 2 attends to what was added at layer 1, so each token of the prompt matters."""
    directory = tiny.save_random(tmp_path / "model", num_hidden_layers=3)
    model = gp.load_model(directory, opening=opening)
    network = transformers.AutoModelForCausalLM.from_pretrained(directory)
    result = gp.contrast(model, build_rows(), **QUICK | {"layers": [1]})
    row, files = result.row_of("many"), [tmp_path / "v.gguf", tmp_path / "v.safetensors"]
    for file in files:
        result.export(file, "MANY")
    tested = [tokenize_row(model, given) for given in build_rows() if given["prompt"] in SPLITS[2]]
    prompts = ["The", "The small cat by the river"]
    steered = gp.steer(model, result, "many", prompts, max_tokens=5, top_p=1e-6)
    greedy = {"max_new_tokens": 5, "min_new_tokens": 1, "eos_token_id": model.tokenizer.eos}

    def compute_log_prob(prompt, reply):
        logits = network(torch.tensor([prompt + reply])).logits[0, len(prompt) - 1 : -1]
        return logits.log_softmax(1)[range(len(reply)), reply].sum().item()

    def compute_log_odds():
        odds = [compute_log_prob(p, many) - compute_log_prob(p, one) for p, (one, many) in tested]
        return np.mean(odds)

    baseline, (_, edit) = compute_log_odds(), result.build_edit("many")
    vector = torch.tensor(edit.shift)
    unedited_count = max(len(model.tokenizer.opening), 1)

    def add_vector(_block, _inputs, states):
        return torch.cat([states[:, :unedited_count], states[:, unedited_count:] + vector], 1)

    with tiny.blocks(network)[1].register_forward_hook(add_vector):
        assert compute_log_odds() - baseline == pytest.approx(row["shift"], abs=1e-3)
    for given, options in [(result, {"value": "many"}), *((file, {}) for file in files)]:
        with gp.attach(network, given, **options):
            assert compute_log_odds() - baseline == pytest.approx(row["shift"], abs=1e-3)
            for prompt, text in zip(model.tokenizer.prompts(prompts), steered, strict=True):
                reply = network.generate(torch.tensor([prompt]), **greedy)[0, len(prompt) :]
                assert model.tokenizer.decode_after_word([reply.tolist()]) == [text.text]


def test_what_no_export_can_hold_is_chosen_only_if_nothing_else_steers(
    tiny_model, contrast, tmp_path
):
    for value, export in zip(contrast.values, contrast.exports, strict=True):
        chosen = contrast.row_of(value)
        assert chosen["method"] in ADDITIVE_METHODS and chosen["layer"] == 1
        assert all(export[key] == chosen[key] for key in ("method", "layer", "value", "dose"))
    setting = gp.contrast(tiny_model, build_rows(), **QUICK | {"methods": ["do"]})
    assert setting.build_edit("many")[1].subspace is not None
    with pytest.raises(gp.InputError, match="An export adds a vector"):
        setting.export(tmp_path / "many.safetensors", "many")


def test_the_intervals_allow_for_the_draw_of_the_phrasings():
    """Each of five phrasings has an effect of its own, and the true mean is 0."""
    rng, groups = np.random.default_rng(0), np.arange(20)
    prompts = [f"How was thing{row}?" for row in groups]
    replies = [[f"Thing{row} is good{row % 5}.", f"Thing{row} is bad{row % 5}."] for row in groups]
    phrasings, covered = cluster_phrasings(prompts, replies), []
    for _ in range(200):
        shifts = rng.normal(size=5)[groups % 5] + 0.2 * rng.normal(size=20)
        by_prompt = intervals.mean(shifts, np.ones(20), groups)
        both = by_prompt, add_phrasing_influences(by_prompt, groups, phrasings)
        covered.append([low < 0 < high for low, high in (each.interval() for each in both)])
    without, with_them = np.mean(covered, 0)
    assert without < 0.8 and with_them > 0.92
    distinct = np.column_stack([groups, groups])
    assert add_phrasing_influences(by_prompt, groups, distinct).interval() == pytest.approx(
        by_prompt.interval()
    )


def test_a_result_counts_the_phrasings_that_repeat(tiny_model, contrast):
    assert any("repeat 4 phrasings" in note for note in contrast.notes)
    estimate = contrast.pairing.get_estimate("chosen/shift", contrast.overall["chosen"]["shift"])
    assert estimate.shared.size == 4 and estimate.shared.any()
    assert estimate.interval()[1] == pytest.approx(
        contrast.overall["chosen"]["shift_high"], rel=1e-4
    )
    alike = gp.contrast(tiny_model, build_rows(in_test=tiny.VERBS[:1]), **QUICK)
    assert any("say nothing of other phrasings" in note for note in alike.notes)


def test_a_failed_export_keeps_the_contrast(contrast, tmp_path, monkeypatch):
    monkeypatch.setenv("GEOPROBE_CACHE", str(tmp_path))
    with pytest.raises(gp.InputError, match="(?s)is a folder.*The contrast is kept in"):
        contrast.export(tmp_path, "many")
    (copy,) = tmp_path.glob("unsaved/*")
    assert gp.load_contrast(copy).to_rows() == contrast.to_rows()


def test_the_command_saves_steers_compares_and_repeats(tiny_folder, contrast, tmp_path, capsys):
    rows = [row | {"prompt": f"<script>{row['prompt']}"} for row in build_rows()]
    names = {"many": "<b>$many$", "prompt": "query"}
    rows = [{names.get(key, key): cell for key, cell in row.items()} for row in rows]
    (tmp_path / "rows.json").write_text(json.dumps(rows))
    (tmp_path / "other.txt").write_text("\n".join(UNRELATED))
    flags = [f"--model={tiny_folder}", f"--rows={tmp_path}/rows.json", "--methods=gradient,erasure"]
    flags += [f"--unrelated={tmp_path}/other.txt", f"--export={tmp_path}/v.gguf", "--value=one"]
    flags.append("--columns=prompt=query")
    assert main(["contrast", *flags, "--layers=1", f"--out={tmp_path}/a"]) == 0
    saved, page = gp.load_contrast(tmp_path / "a"), (tmp_path / "a/report.html").read_text()
    assert capsys.readouterr().out.strip() == repr(saved) and (tmp_path / "v.gguf").exists()
    assert "<script>" not in page + saved._repr_html_() and "<b>$" not in page
    assert all(html.escape(sample["steered"][0].strip()) in page for sample in saved.samples)
    assert [sample["unrelated"] for sample in saved.samples] == [False] * 4 + [True] * 2

    command = html.unescape(re.search("<pre>(.*)</pre>", page)[1])
    assert main(shlex.split(command)[1:]) == 0
    assert capsys.readouterr().out.strip() == repr(saved)
    for flag, title in (("--value=one", "Towards one, by gradient"), ("--erase", "Erased")):
        assert main(["steer", f"--run={tmp_path}/a", flag, "--prompt=The old", "--strength=2"]) == 0
        assert f"{title} at layer 1, strength 2\n  > The old → " in capsys.readouterr().out
    assert main(["steer", f"--run={tmp_path}/a", "--value=few"]) == 2


def test_contrasts_on_the_same_rows_are_paired(tiny_model, contrast):
    weaker = gp.contrast(tiny_model, build_rows()[::-1], **QUICK | {"methods": "mean-difference"})
    comparison = gp.compare(contrast, weaker, names=["all", "mean"])
    first, second = comparison.to_rows()
    assert (
        contrast.row_of("one")["method"] in first["method"]
        and second["method"] == "mean-difference"
    )
    assert second["paired"] and second["shift_difference_high"] < 0
    assert second["shift_difference"] == pytest.approx(second["shift"] - first["shift"])
    assert "side effect" in repr(comparison) and comparison.figures()["comparison"].axes


def test_a_repeated_contrast_runs_no_model(tiny_model, contrast, monkeypatch):
    monkeypatch.setattr(type(tiny_model.network), "parts", property(lambda _: 1 / 0))
    assert gp.contrast(tiny_model, build_rows(), **OPTIONS).to_rows() == contrast.to_rows()


def test_an_edit_that_overflows_is_refused(tiny_model):
    edit = Direction("pca", np.full(32, np.nan, "f4"), np.zeros(32)).edit(1.0)
    with pytest.raises(gp.InputError, match="NaN or infinity"):
        Replies(tiny_model, [[0, 5]], [[6, 7]], [0]).compute_log_prob_deltas(0, edit)


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ({"budget": 0}, "budget must be"),
        ({"budget": float("nan")}, "budget must be"),
        ({"layers": [2]}, "no layer 2"),
        ({"layers": []}, "one or more of 0 to 1"),
        ({"methods": ["das"]}, "no method 'das'"),
        ({"methods": "erasure, random"}, "are controls"),
        ({"methods": ["random"]}, "are controls"),
        ({"budget": 1e-5}, "budget must be 0.0001 to 20"),
        ({"values": "one,few"}, "no header with the replies one, few"),
        ({"values": ["one", "few"]}, "no header with the replies one, few"),
        ({"chat": True}, "no chat template"),
    ],
)
def test_invalid_options_are_refused_before_the_model_runs(idle_model, options, cause):
    with pytest.raises(gp.InputError, match=cause):
        gp.contrast(idle_model, build_rows(), **options)


def test_invalid_uses_of_the_result_are_refused(contrast, tmp_path):
    other = gp.load_model(tiny.save_random(tmp_path))
    for call, cause in {
        lambda: gp.steer(other, contrast, "many", "The"): "contrast was fitted on",
        lambda: contrast.build_edit("few"): "choose from one, many",
        lambda: contrast.build_edit("one", float("inf")): "strength must be",
        lambda: contrast.build_edit("one", method="das"): "no method 'das'",
        lambda: contrast.export(tmp_path / "a.gguf", None): "no value None",
    }.items():
        with pytest.raises(gp.InputError, match=cause):
            call()
