"""Words of several tokens in the information scores, against transformers, pair by pair."""

import numpy as np
import pytest
import scipy.special
import torch
import transformers

import geoprobe as gp
from geoprobe.studies.common.text import sequences as strings
from geoprobe.studies.probe.contexts import running_text
from tests import reference, tiny

pytestmark = pytest.mark.filterwarnings("ignore::geoprobe.Notice")

# They part at the first token, after a shared one, and where one of them ends.
LONG = [("is here", "are here"), ("has now", "has here"), tiny.LONG_VERB]


def concept_of(folder, pairs):
    (folder / "list.tsv").write_text("\n".join(map("\t".join, [("sg", "pl"), *pairs])))
    return gp.load_concept(folder / "list.tsv")


def examples_of(pairs, count):
    values = {c: int(fact not in dict(tiny.VERBS)) for c, fact, *_ in tiny.sentences(count, 3)}
    return [
        gp.Example(context=context, fact=pairs[index % len(pairs)][value], value=value)
        for index, (context, value) in enumerate(values.items())
    ]


class WholeWords:
    """The probability of a word and its end, by a hook on the state where its forms part."""

    def __init__(self, folder, layer):
        self.model = transformers.AutoModelForCausalLM.from_pretrained(folder)
        self.tokenizer, self.layer = transformers.AutoTokenizer.from_pretrained(folder), layer
        texts = [self.tokenizer.decode([token]) for token in range(len(self.tokenizer))]
        self.ends = np.array([not (text[0].isalnum() or text[0] == "\ufffd") for text in texts])

    def run(self, context, forms, states=None):
        """The site's own state, and for each of `states` the forms' log probabilities."""
        start, *words = self.tokenizer([tiny.EOS + context, *(f" {f}" for f in forms)])["input_ids"]
        shared = next(i for i in range(9) if words[0][i : i + 1] != words[1][i : i + 1])
        at, seen, columns = len(start) - 1 + shared * (self.layer is None), [], []

        def hook(_, __, output):
            seen.append(output[0, at].numpy().copy())
            if states is not None:
                output[:, at] = torch.tensor(states, dtype=torch.float32)

        base = self.model.transformer
        place = base.ln_f if self.layer is None else base.h[self.layer]
        for word in words:
            with place.register_forward_hook(hook), torch.no_grad():
                logits = self.model(
                    torch.tensor([start + word] * (1 if states is None else len(states)))
                ).logits
            logs = logits[:, len(start) - 1 :].double().log_softmax(-1).numpy()
            end = scipy.special.logsumexp(logs[:, -1, self.ends], 1)
            columns.append(logs[:, np.arange(len(word)), word].sum(1) + end)
        return seen[0], np.stack(columns, 1)

    def scores(self, rows, subspace):
        items = [(row["context"], row["forms"].split(" / ")) for row in rows]
        states = np.array([self.run(*item)[0] for item in items])
        move = np.asarray(subspace.read, float) @ np.asarray(subspace.write, float).T
        table = [
            self.run(*item, state + (states - state) @ move)[1]
            for item, state in zip(items, states, strict=True)
        ]
        weights = np.full(len(rows), 1 / len(rows))
        return reference.scores_of_table(scipy.special.softmax(table, -1), np.arange(2), weights)


@pytest.mark.parametrize("layer", tiny.mark_slow_except([None, 0], None))
def test_a_list_of_long_words_alone_equals_brute_force(tiny_model, tiny_folder, tmp_path, layer):
    concept, methods = concept_of(tmp_path, LONG), ["pattern", "leace"]
    run = gp.probe(tiny_model, concept, examples_of(LONG, 60), methods=methods, layer=layer)
    assert not run.settings["words_set_aside"]
    for result in run.methods.values():
        expected = WholeWords(tiny_folder, layer).scores(run.examples, result.subspace)
        assert {key: result.scores[key] for key in expected} == pytest.approx(expected, abs=2e-3)


def test_long_and_short_words_count_by_their_contexts(tiny_model, tiny_folder, tmp_path):
    pairs = [*tiny.VERBS[3:], *LONG[:2]]
    concept = concept_of(tmp_path, pairs)
    run = gp.probe(tiny_model, concept, examples_of(pairs, 120), methods=["pattern"])
    result, long = run.methods["pattern"], [row for row in run.examples if " " in row["fact"]]
    states = tiny_model.encode([row["context"] for row in run.examples if row not in long])
    short = gp.evaluate(result.subspace, states, tiny_model.head(concept))
    share = len(long) / len(run.examples)
    for field, value in WholeWords(tiny_folder, None).scores(long, result.subspace).items():
        expected = share * value + (1 - share) * float(getattr(short, field))
        assert 0 < share < 1 and result.scores[field] == pytest.approx(expected, abs=2e-3)


@pytest.mark.slow
def test_four_long_lexemes_get_a_verdict_and_steer(tiny_model, tmp_path):
    pairs = [tuple(f"{verb} here" for verb in pair) for pair in tiny.VERBS[:4]]
    run = gp.probe(
        tiny_model,
        concept_of(tmp_path, pairs),
        examples_of(pairs, 200),
        methods=["causal", "unembedding"],
    )
    # Four lexemes have seven shuffles, so no result could be significant.
    assert run.verdict.outcome == "not enough data" and "only 7 ways" in run.verdict.reasons[0]
    assert [name for name, check in run.verdict.checks.items() if not check.passed] == ["null"]
    assert min(method.scores["subspace_info_share"] for method in run.methods.values()) > 0.8
    texts = gp.steer(tiny_model, run, "pl", ["The old cat near the door"] * 20, max_tokens=3)
    words = [word for text in texts for word in text.words]
    assert words and all(word.endswith(" here") and value == "pl" for word, value in words)


def test_rare_long_words_weigh_by_their_whole_probability(tiny_model, tiny_folder, tmp_path):
    concept, lines = concept_of(tmp_path, [LONG[0], tiny.VERBS[1]]), tiny.texts(6, 0)
    text = strings.encode_lines(tiny_model, lines, 1000, 0, False)
    words = tiny_model.partition(concept)
    found, rare = running_text.find_concept_contexts(tiny_model, concept, words, text, 0, False)
    theirs, contexts = WholeWords(tiny_folder, None), [c for c, *_ in tiny.sentences(6, 0)]
    expected = sum(np.exp(theirs.run(context, LONG[0])[1]).sum() for context in contexts) / 9
    assert rare and found.weights[found.is_long].sum() == pytest.approx(expected, rel=0.03)


def test_an_unpaired_word_counts_by_its_first_token(tiny_model, tmp_path):
    rows = ["word,value", "is here,sg", "was now,sg", "are here,pl", "has now,sg", "has here,pl"]
    (tmp_path / "list.csv").write_text("\n".join(rows))
    words = tiny_model.partition(gp.load_concept(tmp_path / "list.csv"))
    assert words.set_aside == ["has now", "has here"]
    assert tiny_model.tokenizer.decode(words.tokens.values()) == " is was are"
