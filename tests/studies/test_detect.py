"""Reading agreement in the toy language, checked against transformers' own states."""

import csv
import itertools
import json

import numpy as np
import pandas
import pytest
import safetensors.numpy
import scipy.special
import torch
import transformers

import geoprobe as gp
from geoprobe.cli.main import main
from geoprobe.core.place import EMBEDDING
from geoprobe.data.labelled.loading import load_labelled, load_sets
from geoprobe.models.text.spans import spans_of
from geoprobe.studies.detect.dataset import load_dataset
from geoprobe.studies.detect.options import DetectOptions
from geoprobe.studies.detect.pooling import PooledStates
from tests import tiny

pytestmark = pytest.mark.filterwarnings("ignore::geoprobe.Notice")

TEMPLATE = (
    "{% for m in messages %}<|endoftext|>{{ m.role }}\n{{ m.content }}\n{% endfor %}"
    "{% if add_generation_prompt %}<|endoftext|>assistant\n{% endif %}"
)


def make_subject_rows(flipped=False, places=tiny.PLACES[:3]):
    """A subject's number, which its one word gives away."""
    cases = itertools.product(tiny.ADJECTIVES, tiny.NOUNS, (0, 1), places)
    return [
        {
            "text": f"The {adjective} {noun}{'s' * plural} {place}",
            "label": ["1", "2"][plural ^ flipped],
        }
        for adjective, noun, plural, place in cases
    ]


@pytest.fixture(scope="module")
def fitted_detector(tiny_model):
    transfer = {
        "same": make_subject_rows(False, tiny.PLACES[3:4]),
        "turned": make_subject_rows(True, tiny.PLACES[4:]),
    }
    question = {"question": "{text}", "answers": {1: "is", 2: "are"}}
    return gp.detect(tiny_model, make_subject_rows(), transfer=transfer, **question)


def compute_torch_states(directory, text, layer):
    model = transformers.AutoModelForCausalLM.from_pretrained(directory)
    tokens = [0, *transformers.AutoTokenizer.from_pretrained(directory).encode(text)]
    return tiny.torch_states(model, tokens)[0][layer][1:]


def test_it_reads_the_concept_and_is_honest_about_the_words(fitted_detector):
    checks = fitted_detector.verdict.checks
    assert (
        fitted_detector.values == ["1", "2"]
        and fitted_detector.chosen["accuracy"] == 1
        and fitted_detector.chosen["layer"] == 0
    )
    assert checks["null"].passed and checks["length"].passed and checks["use"].passed
    assert checks["words"].passed is False and fitted_detector.verdict.outcome == "not supported"
    assert checks["transfer to turned"].passed is False
    assert checks["transfer to same"].passed and "is reversed" in checks["transfer to turned"].text
    assert len(fitted_detector.to_rows()) == 2 * 2 * 2 and fitted_detector.sets[0]["recall"] is None


def test_the_order_of_words_is_more_than_the_words(tiny_model):
    """Both nouns are in every text, and neither neighbours tell which is the subject."""
    cases = itertools.product(tiny.NOUNS, tiny.NOUNS, tiny.ADJECTIVES[:3], (0, 1))
    rows = [
        (
            f"So the {kind} {a}{'s' * plural} and the {kind} {b}{'s' * (1 - plural)} and the end",
            plural,
        )
        for a, b, kind, plural in cases
    ]
    detector = gp.detect(tiny_model, rows)
    assert detector.verdict.outcome == "supported", detector
    assert "not about whether the model uses it" in " ".join(repr(detector).split())


def test_random_labels_are_not_supported(tiny_model):
    texts = [row["text"] for row in make_subject_rows()]
    for seed in range(3):
        labels = np.random.default_rng(seed).integers(2, size=len(texts))
        detector = gp.detect(tiny_model, {"text": texts, "label": labels}, layers=[1])
        assert not detector.verdict.supported and detector.chosen["accuracy"] < 0.7
        assert detector.verdict.checks["null"].passed is False


def test_the_saved_weights_score_transformers_states_without_geoprobe(
    fitted_detector, tiny_model, tiny_folder, tmp_path
):
    fitted_detector.save(tmp_path / "saved")
    stored = safetensors.numpy.load_file(tmp_path / "saved/weights.safetensors")
    text, row = "The kind dogs by the river", fitted_detector.chosen
    logits = (
        compute_torch_states(tiny_folder, text, row["layer"]) @ stored["weight"].T + stored["bias"]
    )
    pooled = logits.mean(0) if row["pooling"] == "mean" else logits[-1]
    (scored,) = gp.load_detector(tmp_path / "saved").score(tiny_model, text)
    assert scored.value == "2" and "".join(scored.tokens) == text
    np.testing.assert_allclose(scored.token_scores, logits[:, 1] - logits[:, 0], atol=1e-2)
    np.testing.assert_allclose(
        [*scored.probabilities.values()], scipy.special.softmax(pooled), atol=1e-4
    )
    assert repr(gp.load_detector(tmp_path / "saved")) == repr(fitted_detector)
    assert gp.compare(fitted_detector, tmp_path / "saved", names=["a", "b"]).to_rows()[1]["paired"]


def test_the_reported_accuracy_is_that_of_score(tiny_model):
    rows = [row | {"label": row["text"].split()[1][0]} for row in make_subject_rows()]
    rows = [row for index, row in enumerate(rows) if row["label"] != "o" or index % 2]
    tested = [row | {"text": row["text"].replace("The", "A tall")} for row in rows]
    detector = gp.detect(tiny_model, rows, test_rows=tested, layers=[1])
    scored, labels = (
        detector.score(tiny_model, [r["text"] for r in tested]),
        [r["label"] for r in tested],
    )
    is_correct = pandas.Series([one.value for one in scored]) == labels
    assert detector.chosen["accuracy"] == pytest.approx(is_correct.groupby(labels).mean().mean())
    assert detector.subspace.rank == 4
    for one in scored[:9]:
        pooled = (
            np.mean(one.token_scores)
            if detector.chosen["pooling"] == "mean"
            else one.token_scores[-1]
        )
        assert one.score == pytest.approx(pooled)


def test_the_use_is_that_of_a_torch_hook(fitted_detector, tiny_folder):
    model = transformers.AutoModelForCausalLM.from_pretrained(tiny_folder)
    tokenizer = transformers.AutoTokenizer.from_pretrained(tiny_folder)
    dataset, _ = load_dataset(DetectOptions(rows=make_subject_rows()))
    (singular,), (plural,) = tokenizer.encode(" is"), tokenizer.encode(" are")
    encoded = [[0, *tokenizer.encode(row.content)] for row in dataset.rows]
    states = [tiny.torch_states(model, tokens)[0][0][1:] for tokens in encoded]
    means = np.array(
        [s.mean(0) if fitted_detector.chosen["pooling"] == "mean" else s[-1] for s in states]
    )
    gap = np.subtract(
        *(means[dataset.fitted][dataset.labels[dataset.fitted] == v].mean(0) for v in (1, 0))
    )
    shift = torch.tensor(
        np.asarray(gap @ fitted_detector.subspace.read @ fitted_detector.subspace.write.T)
    )

    def compute_log_odds(row, strength):
        def add(_module, _inputs, output):
            output[0, 1 : len(encoded[row])] += strength * shift

        with model.transformer.h[0].register_forward_hook(add), torch.no_grad():
            tokens = torch.tensor([encoded[row]])
            logits = model(tokens).logits[0, -1]
        return float(logits[plural] - logits[singular])

    ones, twos = (dataset.test[dataset.labels[dataset.test] == value] for value in (0, 1))
    baseline = [np.mean([compute_log_odds(row, 0) for row in rows]) for rows in (ones, twos)]
    shifted = [
        np.mean([compute_log_odds(row, d) for row in rows]) for rows, d in ((ones, 1), (twos, -1))
    ]
    turned = (shifted[0] - baseline[0] + baseline[1] - shifted[1]) / 2 / (baseline[1] - baseline[0])
    assert fitted_detector.use["gap"] == pytest.approx(baseline[1] - baseline[0], rel=1e-3)
    assert fitted_detector.use["turned"] == pytest.approx(turned, abs=2e-3)


def test_the_subspace_works_in_the_other_studies(fitted_detector, tiny_model, tiny_folder, inputs):
    task, subspace = gp.load_task(inputs / "pairs.json"), fitted_detector.subspace
    assert subspace.origin.layer == 0 and np.asarray(
        subspace.read
    ).T @ subspace.write == pytest.approx(1)
    traced = gp.trace(tiny_model, task, layers=[0], subspace=subspace, information=False)
    assert any(row["method"] == "given" for row in traced.to_rows())
    batch = tiny_model.tokenize("The old cats near the door")
    edit = {gp.Place(0): lambda h: h.at[:, 1:].set(subspace.erase(h)[:, 1:])}
    model = transformers.AutoModelForCausalLM.from_pretrained(tiny_folder)
    with gp.attach(model, subspace), torch.no_grad():
        logits = model(torch.tensor(batch.tokens).long()).logits[:, -1]
    np.testing.assert_allclose(logits, gp.forward(tiny_model, batch, edit).logits, atol=2e-3)


def test_a_chat_is_pooled_over_its_last_turn(tmp_path):
    tiny.save_random(tmp_path, "Llama")
    (tmp_path / "chat_template.jinja").write_text(TEMPLATE)
    model = gp.load_model(tmp_path)
    prompt, reply = ("user", "The old cat"), ("assistant", "The cat is here")
    for content, question in itertools.product(
        [(prompt,), (prompt, reply)], [None, "Is {text} now"]
    ):
        (span,) = spans_of(model, [content], False, 96, question)
        assert model.tokenizer.decode(span.tokens[span.first : span.stop]).strip() == content[-1][1]
        assert model.tokenizer.decode(span.tokens).startswith("<|endoftext|>user\n")
    chats = [
        {"messages": [prompt, ("assistant", row["text"])], "label": row["label"]}
        for row in make_subject_rows()
    ]
    detector = gp.detect(model, chats[:60], layers=[0])
    turns = [{"role": role, "content": content} for role, content in (prompt, reply)]
    assert "".join(detector.score(model, turns)[0].tokens) == reply[1]


@pytest.mark.parametrize("with_head", [True, False])
def test_an_encoder_is_pooled_without_its_special_tokens(tmp_path, with_head):
    words = sorted({word.lower() for row in make_subject_rows() for word in row["text"].split()})
    vocabulary = {
        word: index
        for index, word in enumerate(["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]", *words])
    }
    (tokenizer := transformers.BertTokenizer(vocabulary)).save_pretrained(tmp_path)
    sizes = {
        "hidden_size": 16,
        "num_hidden_layers": 2,
        "num_attention_heads": 2,
        "intermediate_size": 20,
    }
    config = transformers.BertConfig(vocab_size=len(vocabulary), initializer_range=0.3, **sizes)
    bert = (transformers.BertForMaskedLM if with_head else transformers.BertModel)(config).eval()
    bert.save_pretrained(tmp_path)
    model, texts = gp.load_model(tmp_path), ["the old cat", "the old cats near the door"]
    pooled = PooledStates(
        model, spans_of(model, texts, False, 96), [EMBEDDING, gp.Place(0), gp.Place(1)]
    )
    for row, text in enumerate(texts):
        with torch.no_grad():
            hidden = bert(
                **tokenizer(text, return_tensors="pt"), output_hidden_states=True
            ).hidden_states
        for layer, states in enumerate(hidden, -1):
            np.testing.assert_allclose(
                pooled[gp.Place(layer), "mean"][row], states[0, 1:-1].mean(0), atol=1e-4
            )
            np.testing.assert_allclose(
                pooled[gp.Place(layer), "last"][row], states[0, -2], atol=1e-4
            )
    assert gp.detect(model, make_subject_rows()).verdict.checks["null"].passed
    with pytest.raises(gp.InputError, match="runs through torch"):
        gp.detect(model, make_subject_rows(), question="{text} so", answers=["cat", "cats"])


def test_long_texts_are_cut_and_counted(tiny_model):
    rows = make_subject_rows()[:60] + [{"text": "The old cat is here. " * 40, "label": "1"}]
    assert "1 of 61 texts are over 96 tokens" in gp.detect(tiny_model, rows, layers=[0]).notes[0]


@pytest.mark.quick
def test_copies_and_groups_stay_in_one_split():
    rows = [row | {"group": f"g{index // 4}"} for index, row in enumerate(make_subject_rows())]
    rows += [{"text": row["text"].upper() + "!", "label": row["label"]} for row in rows[::3]]
    transfer = [rows[:100] + make_subject_rows(places=["up"])]
    dataset, _ = load_dataset(DetectOptions(rows=rows, transfer=transfer))
    for key in (lambda row: row.content.lower().strip("!"), lambda row: row.group or id(row)):
        splits = [
            {key(dataset.rows[r]) for r in part}
            for part in (dataset.train, dataset.validation, dataset.test)
        ]
        assert sum(map(len, splits)) == len(set.union(*splits))
    fitted = {dataset.rows[row].content for row in dataset.fitted}
    assert fitted.isdisjoint(dataset.rows[row].content for row in dataset.transfer["transfer"])
    with_test, _ = load_dataset(DetectOptions(rows=rows, test_rows=rows[:20]))
    assert {"g0", "g4"}.isdisjoint(with_test.rows[row].group for row in with_test.fitted)


@pytest.mark.quick
def test_every_form_gives_the_same_rows(tmp_path):
    frame = pandas.DataFrame(make_subject_rows())
    frame.to_csv(tmp_path / "a.csv")
    frame.to_csv(tmp_path / "bare.tsv", sep="\t", header=False, index=False)
    frame.set_axis(["body", "stars"], axis=1)[["stars", "body"]].to_csv(
        tmp_path / "b.csv", index=False
    )
    frame.to_json(tmp_path / "a.jsonl", orient="records", lines=True)
    frame.to_excel(tmp_path / "a.xlsx")
    frame.astype({"label": float}).to_parquet(tmp_path / "a.parquet")
    forms = [*tmp_path.iterdir(), frame, frame.to_dict("list"), list(frame.itertuples(index=False))]
    expected = [(row["text"], row["label"], "") for row in make_subject_rows()]
    for form in forms:
        assert load_labelled(form, "rows", {}).rows == expected, form
        assert [one.rows for one in load_sets(form, {})] == [expected], form
        assert len(load_sets([form, form], {})) == len(load_sets({"a": form, "b": form}, {})) == 2


QUESTION = {"question": "{text} so", "answers": ["a", "b"]}
RARE_LABEL_ROWS = [
    {"text": f"A {noun} {verb}", "label": "x"} for noun in tiny.NOUNS for verb in "ab"
]


@pytest.mark.parametrize(
    ("options", "message", "corrections"),
    [
        (
            {"rows": [{"text": "a", "label": "x"}] * 30},
            "have one label",
            [{"rows": make_subject_rows()}],
        ),
        (
            {"rows": make_subject_rows() + RARE_LABEL_ROWS[:1]},
            "'x' has only 1 different texts",
            [{"rows": make_subject_rows() + RARE_LABEL_ROWS}],
        ),
        ({"max_examples": 12}, "the 12 rows that --max-examples takes", [{"max_examples": 99}]),
        (
            {"transfer": [{"text": "a", "label": "x"}]},
            "has the label 'x'.*give all sets the same labels",
            [{"transfer": [{"text": "a", "label": "1"}]}],
        ),
        (
            QUESTION | {"question": "Well?"},
            "must have {text} once",
            [{"question": "{text} Overall it was"}],
        ),
        (QUESTION | {"answers": ["a"]}, "for each of the values 1, 2", [QUESTION]),
        (
            QUESTION | {"layers": 1},
            "choose an earlier layer, or leave the question out",
            [{"layers": 0}, {"question": None, "answers": None}],
        ),
    ],
)
def test_bad_input_is_named_before_the_model_runs(idle_model, options, message, corrections):
    options = {"rows": make_subject_rows()} | options
    with pytest.raises(gp.InputError, match=message):
        gp.detect(idle_model, **options)
    for correction in corrections:
        with pytest.raises(ZeroDivisionError):  # the input is accepted, and the model runs
            gp.detect(idle_model, **options | correction)


@pytest.mark.quick
def test_labelled_texts_given_to_another_study_point_here():
    with pytest.raises(gp.InputError, match="input of geoprobe detect"):
        gp.load_task(make_subject_rows())


@pytest.mark.quick
@pytest.mark.parametrize(
    ("version", "heading", "text_columns"),
    [(1, "chosen on 36", {}), (2, "10-fold cross-validation", {"text": "answer"})],
)
def test_a_stored_detector_opens(version, heading, text_columns):
    stored = gp.load_detector(tiny.TRAINED.parent / f"results/detector-format-{version}")
    assert stored.values == ["1", "2"] and stored.weight.shape == (2, 32)
    assert "AUROC" in repr(stored) and len(stored.to_rows()) == len(stored.rows) == 8
    assert heading in " ".join(repr(stored).split())
    assert stored.settings["text_columns"] == text_columns


@pytest.mark.parametrize("version", [1, 2])
def test_a_stored_detector_scores_and_saves_again(tiny_model, tmp_path, version):
    stored = gp.load_detector(tiny.TRAINED.parent / f"results/detector-format-{version}")
    rows = make_subject_rows(places=tiny.PLACES[3:4])
    scored = stored.score(tiny_model, [row["text"] for row in rows])
    assert [one.value for one in scored] == [row["label"] for row in rows]
    stored.save(tmp_path / "again")
    assert repr(gp.load_detector(tmp_path / "again")) == repr(stored)


def test_the_commands_and_text_that_stays_text(tiny_folder, tmp_path, capsys, monkeypatch):
    pandas.DataFrame(make_subject_rows()).to_csv(tmp_path / "rows.csv", index=False)
    out, table, page = tmp_path / "detector", tmp_path / "scores.csv", tmp_path / "scores.html"
    detect = ["detect", f"--model={tiny_folder}", f"--rows={tmp_path}/rows.csv", f"--out={out}"]
    assert main([*detect, "--question={text} near the door", "--answers=2=are,1=is"]) == 0
    assert "--answers=is,are" in (out / "report.html").read_text()
    texts = ["=1+1 <script>cats</script>", "", "Die Kätzchen 猫 🙂 here", "The old cat"]
    lines = [json.dumps({"id": f"t{index}", "text": text}) for index, text in enumerate(texts)]
    (tmp_path / "new.jsonl").write_text("\n".join(lines))
    monkeypatch.setattr("geoprobe.data.tables.passages._CHUNK_ROW_COUNT", 2)
    monkeypatch.setattr("geoprobe.studies.detect.scoring._BATCH_TEXT_COUNT", 2)
    score = ["score", f"--detector={out}", f"--texts={tmp_path}/new.jsonl", f"--out={table}"]
    assert main([*score, f"--page={page}"]) == 0
    rows = list(csv.DictReader(table.read_text("utf-8-sig").splitlines()))
    assert [(row["row"], row["id"]) for row in rows] == [("1", "t0"), ("3", "t2"), ("4", "t3")]
    assert rows[0]["text"] == "'" + texts[0] and "<script" not in page.read_text()
    assert "".join(json.loads(rows[1]["tokens"])) == texts[2]
    assert len(json.loads(rows[1]["token_scores"])) == len(json.loads(rows[1]["tokens"]))
    assert main(score) == 2 and main([*score, "--overwrite", f"--page={page}"]) == 0
    assert main([*score[:-1], f"--out={tmp_path}/rows.csv", "--overwrite"]) == 2
    capsys.readouterr()
    assert main([*score[:2], "--text=The old cats in the town"]) == 0
    assert "The old cats in the town,2," in capsys.readouterr().out
