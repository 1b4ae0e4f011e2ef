"""What the binaries in `experiments/` share: their flags and their two output files."""

import json
import sys
from collections.abc import Callable
from pathlib import Path
from typing import Any, NoReturn

from absl import flags
from matplotlib.figure import Figure

from geoprobe.cli import common_flags, compilations, shell
from geoprobe.cli.shell import Flags
from geoprobe.data.concepts.loading import load_concept
from geoprobe.storage.destination import check_file, writing
from geoprobe.storage.file_kinds import FileKind, first_bytes
from geoprobe.studies.common.command import open_model
from geoprobe.studies.probe.options import MAX_EXAMPLES, TOKENS, ProbeOptions
from support.experiment import Experiment

_LANGUAGES = {  # the model, concept and dataset
    "english": ("openai-community/gpt2", "verbal-number", "linzen"),
    "french": ("ClassCat/gpt2-base-french", "grammatical-gender", "ud-french"),
}


def _as_json(numbers: Any) -> bytes:
    return json.dumps(numbers, indent=1).encode()


def _is_table(file: Path) -> bool:
    """Whether the file is JSON, laid out exactly as an experiment writes it."""
    content = file.read_bytes()
    try:
        return _as_json(json.loads(content)) == content
    except ValueError:
        return False


_TABLE = FileKind("table of an experiment", (".json",), _is_table)
_FIGURE = FileKind("figure", (".png",), lambda file: b"Software\0Matplotlib" in first_bytes(file))


def experiment_from(options: Flags) -> Experiment:
    """The model, concept and data that the common flags name."""
    model, concept, dataset = _LANGUAGES[options.language]
    probe_options = ProbeOptions(
        concept=load_concept(options.concept or concept),
        examples=None if options.sampled else options.examples or dataset,
        tokens=options.tokens,
        max_examples=options.max_examples,
        seed=options.seed,
    )
    return Experiment(open_model(options, options.model or model), probe_options)


def _define_study_flags(values: flags.FlagValues) -> None:
    to: dict[str, Any] = {"flag_values": values}
    flags.DEFINE_enum("language", "english", list(_LANGUAGES), "Sets the defaults.", **to)
    common_flags.define_model_flags(values, None, "A hub name or a folder.")
    flags.DEFINE_string("concept", None, "A bundled name or a word list.", **to)
    flags.DEFINE_multi_string("examples", None, "Files or datasets.", **to)
    flags.DEFINE_bool("sampled", False, "Use sampled text in place of examples.", **to)
    flags.DEFINE_integer("tokens", TOKENS, "How many to sample or read.", 1, **to)
    flags.DEFINE_integer("max-examples", MAX_EXAMPLES, "Sample down to this.", 1, **to)
    flags.DEFINE_integer("seed", 0, "For sampling, splitting and fitting.", 0, **to)


def launch(
    name: str,
    description: str | None,
    run: Callable[[Flags], Any],
    draw: Callable[[Any], Figure],
    define: shell.FlagDefiner = lambda values: None,
    shared: shell.FlagDefiner = _define_study_flags,
) -> NoReturn:
    """Runs an experiment on the command line's flags, and writes `NAME.json` and `NAME.png`."""

    def define_all(values: flags.FlagValues) -> None:
        shared(values)
        flags.DEFINE_string("out", "results", f"The folder for {name}.json and .png.", values)
        flags.DEFINE_bool("overwrite", False, "Replace those of an earlier run.", values)
        define(values)

    def main(options: Flags) -> None:
        compilations.enable_cache()
        table = check_file(Path(options.out, f"{name}.json"), _TABLE, options.overwrite)
        figure = check_file(table.with_suffix(".png"), _FIGURE, options.overwrite)
        table.parent.mkdir(parents=True, exist_ok=True)
        results = run(options)
        with writing(table, _TABLE, options.overwrite) as file:
            file.write_bytes(_as_json(results))
        with writing(figure, _FIGURE, options.overwrite) as file:
            draw(results).savefig(file, format="png", dpi=110)
        print(f"Wrote {table} and {figure}")

    sys.exit(
        shell.run_with_error_handling(
            lambda: shell.run_command(main, define_all, description, sys.argv[1:])
        )
    )
