"""Show what the cache holds, or clear it. GEOPROBE_CACHE moves it; GEOPROBE_CACHE_GIB limits it.

Examples:
  geoprobe cache
  geoprobe cache --clear
"""

import collections

from absl import flags

from geoprobe.cli.shell import Flags
from geoprobe.core.display import visible
from geoprobe.results.rendering.terminal import align_columns
from geoprobe.storage import eviction
from geoprobe.storage.files import cache_folder


def define_flags(values: flags.FlagValues) -> None:
    """Defines the flags of `geoprobe cache`."""
    flags.DEFINE_bool("clear", False, "Remove the stages and the compiled code.", values)


def _format_size(size: float) -> str:
    return f"{size / 2**20:,.1f} MiB"


def main(options: Flags) -> None:
    """Prints the cache's size by stage, after emptying it if `--clear` is given."""
    limit = eviction.limit()
    sizes = collections.defaultdict(list)
    if options.clear:
        print(f"Removed {_format_size(eviction.shrink(0))}.")
    for entry in eviction.entries():
        sizes[entry.path.parent.name].append(entry.size)
    total_size = _format_size(sum(map(sum, sizes.values())))
    print(visible(f"{cache_folder()} holds {total_size}, of at most {limit / eviction.GIB:g} GiB."))
    rows = [
        [stage, f"{len(file_sizes):,} files", _format_size(sum(file_sizes))]
        for stage, file_sizes in sorted(sizes.items())
    ]
    for line in align_columns(rows):
        print(f"  {line}")
    if files := [path for path in cache_folder().glob("datasets/*/*") if path.is_file()]:
        dataset_size = sum(file.stat().st_size for file in files)
        print(f"Downloaded datasets, which stay: {_format_size(dataset_size)}.")
