"""Put saved results of one kind side by side. Differences are from the first.

Examples:
  geoprobe compare runs/gpt2 runs/pythia
  geoprobe compare runs/step* --out runs/training
"""

from absl import flags

from geoprobe.cli import common_flags
from geoprobe.cli.shell import Flags
from geoprobe.results.comparison.compare import compare
from geoprobe.results.storage.ownership import COMPARISON


def define_flags(values: flags.FlagValues) -> None:
    """Defines the flags of `geoprobe compare`."""
    flags.DEFINE_list("names", None, "One for each; by default the directories'.", values)
    flags.DEFINE_string("method", None, "Whose subspace; by default the first's main one.", values)
    flags.DEFINE_string("out", None, "Save the report, the table and the figure here.", values)
    flags.DEFINE_bool("overwrite", False, "Replace an earlier comparison there.", values)


def main(options: Flags) -> None:
    """Compares the saved results, prints the comparison, and saves it to any `--out`."""
    common_flags.check_output(options, COMPARISON)
    result = compare(options.directories, names=options.names, method=options.method)
    common_flags.save_and_print(result, options)
