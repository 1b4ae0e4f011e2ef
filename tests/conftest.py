"""Settings for all tests, and tiny models that need no download."""

import gc
import os
import warnings
from pathlib import Path

# Importing and tracing create many objects, and each full collection traverses all of torch.
gc.set_threshold(200_000, 10, 100)

# The workers and their subprocesses inherit these variables.
os.environ["TQDM_DISABLE"] = "1"
os.environ["OPENBLAS_NUM_THREADS"] = os.environ["OMP_NUM_THREADS"] = "1"  # idle threads would spin
# On arrays this small, compiling takes far longer than running. So XLA optimises little, and all
# workers, their subprocesses and later runs share one compilation cache.
os.environ.setdefault("JAX_DISABLE_MOST_OPTIMIZATIONS", "true")
os.environ.setdefault("XLA_FLAGS", "--xla_cpu_parallel_codegen_split_count=1")
os.environ["JAX_COMPILATION_CACHE_DIR"] = str(Path(__file__).parents[1] / ".pytest_cache/compiled")
os.environ["JAX_PERSISTENT_CACHE_MIN_COMPILE_TIME_SECS"] = "0"
os.environ["JAX_TRACEBACK_IN_LOCATIONS_LIMIT"] = "0"

import filelock
import hypothesis
import jax
import jaxtyping
import pytest

jax.config.update("jax_numpy_rank_promotion", "raise")
hypothesis.settings.register_profile("quick", max_examples=25, deadline=None, derandomize=True)
hypothesis.settings.load_profile("quick")

# The shapes in these modules' signatures are checked on every trace.
_SHAPED = ["core.arrays", "finders.fantope"]
_SHAPED += [f"scores.affine.{name}" for name in ("pairs", "nodes")]
with jaxtyping.install_import_hook([f"geoprobe.{name}" for name in _SHAPED], "beartype.beartype"):
    import geoprobe as gp

from geoprobe.core import compiled_code
from tests import hooked, tiny

# These files start first, in this order, so that neither worker ends with a long file.
_LONGEST_FILES = [
    "test_devices.py",
    "test_real_models.py",
    "models/test_families.py",
    "test_released.py",
    "test_docs.py",
    "experiments/test_large_model.py",
    "studies/test_circuit.py",
    "studies/test_trace_scores.py",
    "cli/test_command.py",
]


def pytest_configure(config):
    """Makes errors of the warnings that our code causes, except a `Notice` to the user.

    In pyproject.toml, these filters would import geoprobe before the import hook is installed.
    """
    config.addinivalue_line("filterwarnings", r"error:::(geoprobe|tests|benchmarks|support)(\.|$)")
    config.addinivalue_line("filterwarnings", "default::geoprobe.Notice")


def pytest_itemcollected(item):
    if {"data", "storage"} & set(item.path.relative_to(Path(__file__).parent).parts):
        item.add_marker(pytest.mark.quick)


def pytest_collection_modifyitems(items):
    ranks = {Path(__file__).parent / name: rank for rank, name in enumerate(_LONGEST_FILES)}
    items.sort(key=lambda item: ranks.get(item.path, len(ranks)))


def pytest_collection_finish():
    gc.freeze()  # later collections skip the imported modules' objects


def pytest_unconfigure():
    gc.unfreeze()  # or extension modules report their frozen objects as leaks at exit


@pytest.fixture
def xla_optimizations():
    """Optimises what a test compiles, for tests that spend longer running than compiling."""
    previous = jax.config.read("jax_disable_most_optimizations")
    jax.config.update("jax_disable_most_optimizations", False)
    yield
    jax.config.update("jax_disable_most_optimizations", previous)


@pytest.fixture(scope="module", autouse=True)
def _limit_compiled_code():
    compiled_code.release_if_near_limit()


@pytest.fixture(scope="session")
def shared_folder(tmp_path_factory):
    """The same for all workers of one run."""
    folder = tmp_path_factory.getbasetemp()
    return folder.parent if "PYTEST_XDIST_WORKER" in os.environ else folder


@pytest.fixture(scope="session", autouse=True)
def _private_cache(shared_folder):
    os.environ["GEOPROBE_CACHE"] = str(shared_folder / "cache")


@pytest.fixture(scope="session")
def tiny_folder(shared_folder):
    folder = shared_folder / "tiny-gpt2"
    with filelock.FileLock(shared_folder / "tiny.lock"):
        return folder if folder.exists() else tiny.save_trained(folder, "agreement")


@pytest.fixture(scope="session")
def tiny_model(tiny_folder):
    return gp.load_model(tiny_folder)


@pytest.fixture
def idle_model(tiny_model, tmp_path, monkeypatch):
    """It raises ZeroDivisionError as soon as it runs, and no cache can answer for it."""
    monkeypatch.setenv("GEOPROBE_CACHE", str(tmp_path / "empty"))
    monkeypatch.setattr(type(tiny_model.network), "parts", property(lambda _: 1 / 0))
    return tiny_model


@pytest.fixture(scope="session")
def inputs(shared_folder):
    """With the same paths, one worker's runs are in the cache for the other."""
    folder = shared_folder / "inputs"
    with filelock.FileLock(shared_folder / "inputs.lock"):
        if not folder.exists():
            hooked.write_pairs(tiny.write_inputs(folder) / "pairs.json", 60, 0)
    return folder


@pytest.fixture(scope="session")
def number(inputs):
    return gp.load_concept(inputs / "number.tsv")


@pytest.fixture(scope="session")
def tiny_run(tiny_model, number, inputs):
    with warnings.catch_warnings():
        warnings.simplefilter("ignore", gp.Notice)
        return gp.probe(tiny_model, number, inputs / "examples.tsv")


@pytest.fixture(scope="session")
def saved_run(tiny_run, tmp_path_factory):
    folder = tmp_path_factory.mktemp("runs") / "number"
    tiny_run.save(folder)
    return folder


@pytest.fixture(scope="session")
def gpt2():
    return gp.load_model("openai-community/gpt2")
