"""Aligns the tagged words of a corpus into pairs that differ in the concept's value alone.

Taggers and writers both err, so tags only propose a pair: its spelling has to confirm it. Each
aligner returns its pairs, commonest first, and the tagged forms that it could not pair.
"""

import collections
import re
from collections.abc import Iterable

from geoprobe.data.corpora.treebank import Word

Pair = tuple[str, str]

_IRREGULAR_VERBS = (("is", "are"), ("was", "were"), ("has", "have"), ("does", "do"))
# The list ignores context, so it must not hold words that are nearly always nouns (years, games).
_MIN_VERB_SHARE = 0.2
# One tag on one word may be a slip of the tagger or the writer.
_MIN_VERB_USES = 2
# "Ranking" is no base form, while "bring" is.
_GERUND = re.compile("[aeiouy].*ing$")

# A masculine ending, and the feminine one that replaces it.
_FEMININE_ENDINGS = re.findall(
    r"(\w*)>(\w+)",
    ">e er>ère et>ète et>ette el>elle il>ille ul>ulle en>enne on>onne an>anne ot>otte s>sse f>ve "
    "ef>ève x>se oux>ouce oux>ousse aux>ausse eur>euse teur>trice eau>elle ou>olle c>que c>che "
    "ec>èche ec>ecque g>gue gu>guë in>igne ieux>ieille ais>aîche ori>orite",
)


def align_verbs(words: Iterable[Word]) -> tuple[list[Pair], set[str]]:
    """Pairs English verbs as (singular, plural): *walks*, *walk*.

    The singular must be tagged as one in the corpus. The plural is the verb's base form, so any
    use of the verb attests it. A verb must occur twice, and its regularly spelled *-s* form must be
    a verb in a fifth of its uses, since markers cannot tell a noun from a verb after a subject.
    """
    uses: collections.Counter[str] = collections.Counter()
    verb_uses: collections.Counter[str] = collections.Counter()
    lemmas: collections.Counter[str] = collections.Counter()
    singulars: set[str] = set()
    for word in words:
        if not re.fullmatch("[a-z]{2,}", word.form):
            continue
        uses[word.form] += 1
        if word.upos in ("VERB", "AUX"):
            verb_uses[word.form] += 1
            lemmas[word.lemma] += 1
            if _is_singular_verb(word):
                singulars.add(word.form)

    pairs = [pair for pair in _IRREGULAR_VERBS if any(verb_uses[form] for form in pair)]
    negated = [(f"{singular}n't", f"{plural}n't") for singular, plural in pairs]
    taken = {"be", *(form for pair in pairs for form in pair)}
    for base in sorted(lemmas, key=lambda lemma: (-lemmas[lemma], lemma)):
        singular = _third_person(base)
        if (
            singular in singulars
            and lemmas[base] >= _MIN_VERB_USES
            and verb_uses[singular] >= _MIN_VERB_SHARE * uses[singular]
            and not _GERUND.search(base)
            and taken.isdisjoint((singular, base))
        ):
            pairs.append((singular, base))
            taken.update((singular, base))
    return pairs + negated, singulars - taken


def _is_singular_verb(word: Word) -> bool:
    if word.xpos.startswith("VB"):
        return word.xpos == "VBZ"
    return word.features.items() >= {("Tense", "Pres"), ("Person", "3"), ("Number", "Sing")}


def _third_person(base: str) -> str:
    if re.search("[^aeiou]y$", base):
        return base[:-1] + "ies"
    return base + ("es" if re.search("(s|x|z|ch|sh|[^aeiou]o)$", base) else "s")


def align_adjectives(words: Iterable[Word]) -> tuple[list[Pair], set[str]]:
    """Pairs French adjectives as (masculine, feminine): *vert*, *verte* and *verts*, *vertes*.

    A feminine form must be tagged as one in the corpus. Its lemma is the masculine singular, and
    the plurals follow by rule, except that *-als* or *-aux* has to be attested. A tagger invents
    lemmas (*boxeus* for *boxeuse*), so a guessed one must itself occur as an adjective.
    """
    uses: collections.Counter[str] = collections.Counter()
    lemmas: collections.Counter[str] = collections.Counter()
    vouched: set[str] = set()
    feminines: dict[str, collections.Counter[str]] = collections.defaultdict(collections.Counter)
    for word in words:
        if word.upos == "ADJ" and word.form.isalpha() and word.form.islower():
            uses[word.form] += 1
            lemmas[word.lemma] += 1
            if not word.guessed:
                vouched.add(word.lemma)
            if word.features.get("Gender") == "Fem":
                feminines[word.lemma][word.form.removesuffix("s")] += 1

    pairs: list[Pair] = []
    masculine_forms: set[str] = set()
    feminine_forms: set[str] = set()
    for lemma in sorted(feminines, key=lambda lemma: (-lemmas[lemma], lemma)):
        forms = [form for form, _ in feminines[lemma].most_common() if _is_feminine(lemma, form)]
        plural = _masculine_plural(lemma, uses)
        if not forms or not (lemma in vouched or uses[lemma] or plural in uses):
            continue
        for masculine, feminine in ((lemma, forms[0]), (plural, forms[0] + "s")):
            if masculine and masculine not in feminine_forms and feminine not in masculine_forms:
                pairs.append((masculine, feminine))
                masculine_forms.add(masculine)
                feminine_forms.add(feminine)
    tagged = {form for forms in feminines.values() for form in forms}
    return pairs, tagged - feminine_forms


def _is_feminine(masculine: str, form: str) -> bool:
    return not masculine.endswith("e") and any(
        masculine.endswith(old) and form == masculine.removesuffix(old) + new
        for old, new in _FEMININE_ENDINGS
    )


def _masculine_plural(singular: str, uses: collections.Counter[str]) -> str | None:
    if singular == "tout":
        return "tous"
    if singular.endswith("al"):
        return next((form for form in (singular[:-1] + "ux", singular + "s") if uses[form]), None)
    if singular.endswith(("s", "x")):
        return singular
    return singular + ("x" if singular.endswith("eau") else "s")
