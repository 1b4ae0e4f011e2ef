"""Swaps through transformers' own hooks, and their scores, sharing no code with geoprobe."""

import json

import numpy as np
import scipy.special
import torch
import transformers

from tests import reference, tiny

NOUNS = {"sg": tiny.NOUNS, "pl": [f"{noun}s" for noun in tiny.NOUNS]}
NUMBER = {
    "templates": ["The {adjective} {noun} {place}"],
    "label": "noun",
    "labels": {"sg": ["is"], "pl": ["are"]},
    "variables": {"noun": NOUNS, "adjective": tiny.ADJECTIVES, "place": tiny.PLACES},
}


def write_pairs(path, count, seed, values=("sg", "pl"), verbs=(("is", "are"), ("has", "have"))):
    """CausalGym's pairs in the toy language. The third value's subject is two words long."""
    random, rows, seen = np.random.default_rng(seed), [], set()
    while len(rows) < 2 * count:
        adjective, place = random.choice(tiny.ADJECTIVES), random.choice(tiny.PLACES)
        forms = verbs[random.integers(len(verbs))]
        sides = []
        for value in random.choice(len(values), 2, replace=False):
            noun = random.choice(tiny.NOUNS) + ["", "s", " pilot"][value]
            spans = [f"{tiny.EOS}The {adjective}", f" {noun}", f" {place}"]
            sides.append((spans, values[value], f" {forms[value]}"))
        if seen.isdisjoint(texts := {"".join(side[0]) for side in sides}):
            seen |= texts
            keys = ("base", "base_type", "base_label", "src", "src_type", "src_label")
            rows += [dict(zip(keys, a + b, strict=True)) for a, b in (sides, sides[::-1])]
    path.write_text(json.dumps(rows))
    return rows


class Hooked:
    """A transformers model, one layer, and for each context the position of its site."""

    def __init__(self, folder, layer, contexts, sites):
        self.model = transformers.AutoModelForCausalLM.from_pretrained(
            folder, attn_implementation="eager"
        )
        self.tokenizer = transformers.AutoTokenizer.from_pretrained(folder)
        self.block = self.model.base_model.norm if layer is None else tiny.blocks(self.model)[layer]
        self.contexts = [self.tokens(text) for text in contexts]
        self.positions = [len(self.tokens(text)) - 1 for text in sites]
        self.states = np.array([self.run(i)[0] for i in range(len(contexts))])

    def tokens(self, text):
        return self.tokenizer(text, add_special_tokens=False)["input_ids"]

    def run(self, i, states=None, after=()):
        """Context i's own state; for each state, the log probabilities from its last token on."""
        seen, count = [], 1 if states is None else len(states)

        def hook(_, __, output):
            output = tiny.stream_of(output)
            seen.append(output[0, self.positions[i]].numpy().copy())
            if states is not None:
                output[:, self.positions[i]] = torch.tensor(np.asarray(states), dtype=torch.float32)

        with self.block.register_forward_hook(hook), torch.no_grad():
            logits = self.model(torch.tensor([[*self.contexts[i], *after]] * count)).logits
        return seen[0], logits[:, len(self.contexts[i]) - 1 :].double().log_softmax(-1).numpy()

    def word(self, i, states, word):
        tokens = self.tokens(word)
        return self.run(i, states, tokens[:-1])[1][:, np.arange(len(tokens)), tokens].sum(1)

    def swapped(self, subspace, i, sources):
        if subspace is None:
            return sources
        read, write = np.asarray(subspace.read, float), np.asarray(subspace.write, float)
        return self.states[i] + (sources - self.states[i]) @ read @ write.T

    def information(self, subspace, words, weights=None):
        """The scores and spillover over all n² swaps; `words` maps each to its value."""
        rows = range(len(self.states))
        w = np.ones(len(rows)) if weights is None else np.asarray(weights, float)
        swaps = [self.swapped(subspace, i, self.states) for i in rows]
        table = np.array([[self.word(i, swaps[i], word) for word in words] for i in rows])
        table = scipy.special.softmax(table.transpose(0, 2, 1), axis=-1)
        found = reference.scores_of_table(table, np.array([*words.values()]), w / w.sum())
        joint = np.einsum(
            "i,j,ijx->jx", w, w, np.exp([self.run(i, swaps[i])[1][:, 0] for i in rows])
        )
        inside = np.isin(np.arange(joint.shape[1]), [self.tokens(word)[0] for word in words])
        merged = np.column_stack([joint[:, ~inside], joint[:, inside].sum(1)])
        return found | {"spillover": reference.information(merged / merged.sum())}


def at_region(folder, rows, layer, region):
    """For the bases of pairs that come in both directions."""
    texts = ["".join(row["base"]) for row in rows]
    return Hooked(folder, layer, texts, ["".join(row["base"][: region + 1]) for row in rows])


def interchange(hooked, rows, subspace):
    odds, wins, distances = [], [], []
    for i, row in enumerate(rows):
        new = hooked.swapped(subspace, i, hooked.states[i ^ 1][None])
        before, after = (
            (hooked.word(i, states, row["src_label"]) - hooked.word(i, states, row["base_label"]))[
                0
            ]
            for states in (None, new)
        )
        source, swapped = hooked.run(i ^ 1)[1][0, 0], hooked.run(i, new)[1][0, 0]
        odds.append(after - before)
        wins.append(after > 0)
        distances.append(np.exp(source) @ (source - swapped) / np.log(2))
    return {
        "log_odds": np.mean(odds),
        "interchange_accuracy": np.mean(wins),
        "kl": np.mean(distances),
    }
