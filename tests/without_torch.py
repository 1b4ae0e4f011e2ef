"""Makes transformers act as for a user without the torch extra, which saves seconds of imports.

As a program, it is the `geoprobe` command.
"""

import gc
import sys


def hide_torch():
    gc.set_threshold(200_000, 10, 100)  # as in conftest.py
    sys.modules["torch"] = None
    import transformers

    assert not transformers.is_torch_available() and transformers.AutoTokenizer
    del sys.modules["torch"]  # SciPy would take it for the module


if __name__ == "__main__":
    hide_torch()
    from geoprobe.cli.main import main

    sys.exit(main())
