"""The one driver of every study's command."""

import jax
from absl import flags as absl_flags

from geoprobe.cli import common_flags, compilations
from geoprobe.core.errors import InputError, without_notices
from geoprobe.studies.common.option_types import BOOLEAN, STRING
from geoprobe.studies.common.options import Flags, flag
from geoprobe.studies.common.study import Study


def define_flags(study: Study, values: absl_flags.FlagValues) -> None:
    """Defines the flags of `geoprobe STUDY`."""
    kind = study.result_type.FORMAT.name
    declarations = study.get_flags()
    for name, declaration in {
        "out": flag(None, STRING, f"Save the {kind} and its report.html in this directory."),
        "overwrite": flag(False, BOOLEAN, f"Replace an earlier {kind} there, and any export."),
        "cache": flag(True, BOOLEAN, "Keep compiled code on disk."),
        "distributed": flag(False, BOOLEAN, "Join the other hosts of a cluster job."),
    }.items():
        declarations.setdefault(name, declaration)
    common_flags.define_flags(values, declarations)


def _initialize_jax(flags: Flags) -> None:
    """Joins the other hosts, which must precede any use of JAX, or turns on the compile cache."""
    if flags.distributed:
        try:
            jax.distributed.initialize()
        except ValueError as error:
            raise InputError(f"--distributed found no cluster job ({error})") from error
    elif flags.cache:
        compilations.enable_cache()


def main(study: Study, flags: Flags) -> None:
    """Runs the study. Whatever can be checked without the model is checked first."""
    common_flags.check_output(flags, study.result_type.FORMAT.name)
    _initialize_jax(flags)
    command = study.command_type(flags)
    if saved := command.load_saved():
        result, model = saved
    else:
        options = study.options_type.from_flags(command.flags)
        with without_notices():  # the study reads its inputs again, and gives the notices then
            options.check_inputs()
            command.check(options)
        model = command.load_model()
        result = command.run(study.execute, model, options)
        common_flags.save_and_print(result, flags, command.format_result)
    if jax.process_index() == 0:
        command.export(result, model)
