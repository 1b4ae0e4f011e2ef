"""After a kill or a full disk, an export loads as the old model, as the new one, or not at all."""

import builtins
import contextlib
import errno
import io
import itertools
import os
import shutil
from pathlib import Path

import numpy as np
import peft
import pytest
import safetensors.numpy
import transformers

import geoprobe as gp
from tests import tiny
from tests.models.test_exporting import TEXT, erasure_of, torch_logits
from tests.results.test_interruptions import after_each_kill

pytestmark = pytest.mark.filterwarnings("ignore::geoprobe.Notice")

USER_FILES = {"notes.txt": b"my notes", "LICENSE": b"my edit"}


def read_visible_files(directory):
    """Returns the top-level files that a loader or a reader of the card could open."""
    paths = [path for path in directory.glob("[!.]*") if path.is_file()]
    return {path.name: path.read_bytes() for path in paths}


class Overwrite:
    """Replaces one export with that of another model, whose files have the same names."""

    def __init__(self, root, adapter, shard_sizes):
        self.adapter = adapter
        self.initial_directory = root / "initial"
        self.files, self.logits, self._outcomes = {}, {}, {}
        for scale, version in enumerate(("old", "new"), 1):
            source = root / f"{version}-source"
            network = tiny.gpt2(len(tiny.save_tokenizer(source)), initializer_range=0.1 * scale)
            network.save_pretrained(source, max_shard_size=shard_sizes[scale - 1])
            (source / "LICENSE").write_text(version)
            self.model = gp.load_model(source)
            self.erasure = erasure_of(self.model)
            self.export(root / version)
            if version == "old":
                for name, content in USER_FILES.items():
                    (root / "old/export" / name).write_bytes(content)
            self.files[version] = read_visible_files(root / version / "export")
            self.logits[version] = self._load_logits(root / version / "export")[0]
        self.files["new"]["notes.txt"] = USER_FILES["notes.txt"]
        (root / "old").rename(self.initial_directory)
        assert abs(self.logits["old"] - self.logits["new"]).max() > 0.1

    def export(self, parent):
        self.erasure.export(parent / "export", self.adapter, overwrite=True)

    def _load_logits(self, directory):
        """Returns the logits from each loader that accepts `directory`."""
        # Unlike the auto class, a concrete class also loads without config.json.
        classes = [transformers.AutoModelForCausalLM, transformers.GPT2LMHeadModel]
        classes += [peft.AutoPeftModelForCausalLM] * self.adapter
        logits = []
        for model_class in classes:
            with contextlib.suppress(OSError, ValueError):
                network = model_class.from_pretrained(str(directory), local_files_only=True)
                logits.append(torch_logits(network, self.model))
        if not self.adapter:
            with contextlib.suppress(gp.InputError):
                model = gp.load_model(directory)
                logits.append(gp.forward(model, model.tokenize(TEXT), logits="all").logits)
        return logits

    def classify_state(self, parent):
        """Returns "old", "new" or "unloadable", and fails for any other state of the export."""
        contents = {path.read_bytes() for path in parent.rglob("*") if path.is_file()}
        assert contents >= set(USER_FILES.values())
        files = read_visible_files(parent / "export")
        key = frozenset(files.items()), (parent / "export/.geoprobe-pending").exists()
        if key not in self._outcomes:
            self._outcomes[key] = "unloadable"
            for logits in self._load_logits(parent / "export"):
                assert files in self.files.values()
                self._outcomes[key] = "old" if files == self.files["old"] else "new"
                np.testing.assert_allclose(logits, self.logits[self._outcomes[key]], atol=2e-3)
        return self._outcomes[key]


@contextlib.contextmanager
def limit_allocations(max_count):
    """Raises ENOSPC from each call that writes a file or directory, after `max_count` calls."""
    counter = itertools.count()

    def wrap_operation(operation, is_open):
        def call_operation(*arguments, **options):
            mode = arguments[1] if is_open and arguments[1:] else ""
            if (not is_open or set(mode) & set("w+")) and next(counter) >= max_count:
                if "w" in mode:
                    operation(*arguments, **options).close()  # the file is left truncated
                raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))
            return operation(*arguments, **options)

        return call_operation

    operations = [(io, "open"), (builtins, "open"), (os, "mkdir"), (os, "link")]
    with pytest.MonkeyPatch.context() as patch:
        for module, name in [*operations, (safetensors.numpy, "save_file")]:
            patch.setattr(module, name, wrap_operation(getattr(module, name), name == "open"))
        yield


@pytest.fixture(
    scope="module",
    params=[(False, ("20KB", "20KB")), (False, ("1MB", "80KB")), (True, ("1MB", "1MB"))],
    ids=["shards", "one file to shards", "adapter"],
)
def overwrite(request, tmp_path_factory):
    return Overwrite(tmp_path_factory.mktemp("overwrite"), *request.param)


def test_a_killed_export_never_loads_as_a_wrong_model(overwrite, tmp_path, request):
    parent = shutil.copytree(overwrite.initial_directory, tmp_path / "parent")
    states = after_each_kill(parent, overwrite.export)
    outcomes = list(map(overwrite.classify_state, states))
    assert len(states) >= (100 if request.node.callspec.id == "shards" else 30)
    assert [outcome for outcome, _ in itertools.groupby(outcomes)] == ["old", "unloadable", "new"]
    for state in states[::8]:
        overwrite.export(state)
        assert overwrite.classify_state(state) == "new"


def test_an_export_to_a_full_disk_never_loads_as_a_wrong_model(overwrite, tmp_path):
    outcomes = []
    for max_count in itertools.count():
        parent = Path(shutil.copytree(overwrite.initial_directory, tmp_path / str(max_count)))
        try:
            with limit_allocations(max_count):
                overwrite.export(parent)
        except (OSError, gp.InputError) as error:
            assert "No space left" in str(error)
            outcomes.append(overwrite.classify_state(parent))
        else:
            break
    assert {"old", "unloadable"} <= set(outcomes)
    assert overwrite.classify_state(parent) == "new"
    interrupted = tmp_path / str(outcomes.index("unloadable"))
    with pytest.raises(gp.InputError, match="interrupted; repeat it with --overwrite"):
        gp.load_model(interrupted / "export")
    overwrite.export(interrupted)
    assert overwrite.classify_state(interrupted) == "new"
