"""Build a paired word list from a corpus: spaCy tags plain text, and CoNLL-U has its own tags.

Example:
  python -m spacy download en_core_web_sm
  geoprobe lexicon --concept verbal-number --corpus wiki.txt treebank.conllu --out words.tsv
"""

from pathlib import Path

from absl import flags

from geoprobe.cli.shell import Flags
from geoprobe.core.display import visible
from geoprobe.core.errors import InputError
from geoprobe.data.concepts.loading import load_concept
from geoprobe.data.concepts.tables import concept_table
from geoprobe.data.lexicon.building import BUILDABLE, build_lexicon
from geoprobe.storage.destination import check_file, writing
from geoprobe.storage.file_kinds import FileKind, first_bytes


def _is_word_list(file: Path) -> bool:
    """Whether the file is a word list: its header names the values of a buildable concept."""
    lines = first_bytes(file, 2**16).decode(errors="replace").splitlines()
    header = next((line for line in lines if not line.startswith("#")), "")
    return tuple(header.split("\t")) in [load_concept(name).values for name in BUILDABLE]


_WORD_LIST = FileKind("word list", (".tsv", ".csv", ".txt"), _is_word_list)


def define_flags(values: flags.FlagValues) -> None:
    """Defines the flags of `geoprobe lexicon`."""
    flags.DEFINE_string("concept", BUILDABLE[0], f"{' or '.join(BUILDABLE)}.", values)
    flags.DEFINE_multi_string("corpus", None, "Plain text or CoNLL-U files.", values)
    flags.DEFINE_string("pipeline", None, "A spaCy pipeline; by default the small one.", values)
    flags.DEFINE_string("out", None, "The table to write.", values)
    flags.DEFINE_bool("overwrite", False, "Replace an earlier word list there.", values)


def main(options: Flags) -> None:
    """Builds the word list, and writes it to `--out`."""
    if not options.corpus or not options.out:
        raise InputError("lexicon needs --corpus and --out; see --help.")
    output_path = check_file(options.out, _WORD_LIST, options.overwrite)
    concept = build_lexicon(options.concept, options.corpus, pipeline=options.pipeline)
    with writing(output_path, _WORD_LIST, options.overwrite) as file:
        file.write_bytes(concept_table(concept).encode())
    print(f"Wrote {len(concept.lexemes):,} pairs to {visible(str(output_path))}.")
