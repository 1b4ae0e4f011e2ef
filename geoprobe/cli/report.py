"""Print a saved result, and redraw its report, tables and figures. It needs no model.

Examples:
  geoprobe report runs/number
  geoprobe report their/run --out runs/copy
"""

from absl import flags

from geoprobe.cli import common_flags
from geoprobe.cli.shell import Flags
from geoprobe.core.errors import InputError
from geoprobe.core.progress import print_message
from geoprobe.results.base import load_result
from geoprobe.results.storage.directories import replace_views, resolve_result_path
from geoprobe.results.storage.ownership import detect_kind


def define_flags(values: flags.FlagValues) -> None:
    """Defines the flags of `geoprobe report`."""
    flags.DEFINE_string("out", None, "Save a copy here, and leave the result as it is.", values)
    flags.DEFINE_bool("overwrite", False, "Replace an earlier one of its kind there.", values)


def main(options: Flags) -> None:
    """Prints a saved result, and redraws its report in place or saves a copy under `--out`.

    Redrawing in place does not touch the stored numbers and subspaces.
    """
    if len(options.directories) != 1:
        raise InputError("report needs the directory of one saved run or other result; see --help.")
    (directory,) = options.directories
    common_flags.check_output(options, detect_kind(resolve_result_path(directory)))
    result = load_result(directory)
    common_flags.save_and_print(result, options)
    if not options.out:
        replace_views(directory, result.render_views())
        print_message("")
        print_message(f"Redrawn. Open {directory}/report.html")
