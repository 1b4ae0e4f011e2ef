"""Texts of random words, which are unrelated to each other."""

import string

import numpy as np


def generate_texts(count, word_count=12, seed=0):
    letters = np.random.default_rng(seed).choice(
        list(string.ascii_lowercase), (count, word_count, 6)
    )
    return [" ".join(map("".join, words)) for words in letters]
