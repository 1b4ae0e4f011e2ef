import subprocess
import sys

import pytest

# In a new process, since clearing the caches would make the later tests compile again.
PROGRAM = """
import pathlib, sys
import jax, numpy as np
from geoprobe.core import compiled_code

limit = compiled_code._MAX_MAPPING_COUNT = pathlib.Path(sys.argv[1])
square = jax.jit(lambda x: x * x + 1)
for size in range(1, 21):
    square(np.ones(size)).block_until_ready()
before = compiled_code.count_mappings()
for factor in (3, 1):
    limit.write_text(str(factor * before))
    compiled_code.release_if_near_limit()
    print(before - compiled_code.count_mappings())
"""


@pytest.mark.skipif(sys.platform != "linux", reason="Only Linux has this limit.")
def test_compiled_code_is_released_only_near_the_limit(tmp_path, monkeypatch):
    monkeypatch.setenv("JAX_PLATFORMS", "cpu")
    output = subprocess.check_output([sys.executable, "-c", PROGRAM, tmp_path / "limit"])
    released_far_from_limit, released_near_limit = map(int, output.split())
    assert released_far_from_limit < 20 <= released_near_limit
