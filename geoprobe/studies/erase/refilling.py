"""Rewrites a template's pairs so that both cue words of each come from one split.

A template draws a pair's two cue words independently of each other and of its frame (the text
around the cue), so most pairs straddle two splits. Any word of the same value may fill the slot.
"""

import collections
import re
from collections.abc import Sequence

import numpy as np

from geoprobe.data.splits import TEST, assign_cyclic_splits, text_key
from geoprobe.data.tasks.task import Pair, Sentence, pair_of

_MIN_FRAMES = 12  # with fewer, holding frames out would leave the test split too few sentences


def hash_frame(sentence: Sentence, carriers: Sequence[int]) -> str:
    """Returns the hash of a sentence's text outside the regions `carriers`."""
    return text_key(*(span for index, span in enumerate(sentence.spans) if index not in carriers))


def _replace_cue(sentence: Sentence, donor: Sentence, carriers: Sequence[int]) -> Sentence:
    """Replaces a sentence's cue words, in the regions `carriers`, with those of `donor`.

    Each region keeps its own leading space or punctuation.
    """
    spans = list(sentence.spans)
    for region in carriers:
        words = re.sub(r"^\W*", "", donor.spans[region])
        spans[region] = re.sub(r"(?s)\w.*", "", spans[region]) + words
    return sentence._replace(spans=tuple(spans))


def refill_pairs(
    pairs: Sequence[Pair],
    carriers: Sequence[int],
    word_split_ids: np.ndarray,
    cycle: Sequence[int],
    rng: np.random.Generator,
) -> list[tuple[Pair, int]]:
    """Returns the pairs with new cue words in the regions `carriers`, each with its split index.

    `word_split_ids` (pairs, 2) is the split of each sentence's cue. If there are test words and
    enough frames, the frames are split too, by `cycle`.
    """
    donors: dict[tuple[int, str], dict[tuple, Sentence]] = collections.defaultdict(dict)
    for pair, split_ids in zip(pairs, word_split_ids, strict=True):
        for sentence, split_id in zip(pair.sentences, split_ids, strict=True):
            words = tuple(sentence.spans[region].strip() for region in carriers)
            donors[split_id, sentence.value].setdefault(words, sentence)
    frame_keys = [hash_frame(pair.base, carriers) for pair in pairs]
    frames, frame_ids = np.unique(frame_keys, return_inverse=True)
    pair_split_ids = word_split_ids[:, 0]
    if len(frames) >= _MIN_FRAMES and (word_split_ids == TEST).any():
        pair_split_ids = assign_cyclic_splits([None] * len(frames), cycle, rng)[frame_ids]
    used_texts = set[str]()
    use_counts = collections.Counter[Sentence]()

    def refill_sentence(sentence: Sentence, split_id: int) -> Sentence | None:
        """Inserts the split's least used cue of the same value that makes a new sentence."""
        candidates = donors[split_id, sentence.value].values()
        for donor in sorted(candidates, key=lambda donor: use_counts[donor] + rng.random()):
            refilled = _replace_cue(sentence, donor, carriers)
            if refilled.text not in used_texts:
                used_texts.add(refilled.text)
                use_counts[donor] += 1
                return refilled
        return None

    result = []
    for pair, split_id in zip(pairs, pair_split_ids.tolist(), strict=True):
        base, source = (refill_sentence(sentence, split_id) for sentence in pair.sentences)
        if base and source:
            result.append((pair_of(base, source), split_id))
    return result
