"""Finds a model's files, on the Hugging Face hub or in a directory."""

import contextlib
import dataclasses
import functools
import hashlib
import importlib
import json
import re
import tempfile
from pathlib import Path
from typing import Any

from geoprobe.core.errors import InputError, notify
from geoprobe.models.hub import download_files, download_missing_files
from geoprobe.models.model_files import (
    ADAPTER_CONFIG,
    MODEL_CARD,
    is_config_file,
    is_license_file,
    read_json,
)
from geoprobe.models.weight_files import Tensors, open_tensors
from geoprobe.storage.file_digests import hash_files
from geoprobe.storage.files import PENDING_DIRECTORY

SMALL_FILES = [
    "*.json",
    "*.txt",
    "*.jinja",
    "vocab.*",
    "*.model",
    "*.spm",
    "*.codes",
    "*.tokenizer",
    "*.tiktoken",
    "*.bpe",
]
"""Patterns for the configuration files, and for whatever any of transformers' tokenizers reads."""

IN_MEMORY = " (from memory)"
"""Ends the name of a model that no command can open again."""

_WEIGHT_FILES = ["model.safetensors", "pytorch_model.bin"]  # in order of preference

# Stored runs know their model by these files and its weights, so this list must never change.
_FINGERPRINT_PATTERNS = ["config.json", "*token*.json", "vocab.*", "merges.txt", "*.model"]

_WEIGHT_SUFFIXES = {".safetensors", ".bin", ".pt", ".pth", ".ckpt", ".gguf", ".h5", ".msgpack"}
_TRAINER_STATE = re.compile(r"(training_args|optimizer|scheduler|scaler|rng_state)(_\d+)?")


@dataclasses.dataclass(frozen=True)
class Checkpoint:
    """A local directory with a model's configuration, tokenizer and weights."""

    folder: Path
    weights: list[Path]
    revision: str | None  # the hub's commit
    written: list[int]  # when each weight file was last written, as of opening it
    weight_map: dict[str, str]  # the index's shard of each tensor; empty without an index
    repository: str | None  # the hub's name of the model
    temporary: Any = None  # keeps the directory of a model from memory alive

    def check_unchanged(self) -> None:
        """Refuses weights that were written again or removed since the model was opened."""
        if not all(map(Path.exists, self.weights)) or self.written != _get_mtimes(self.weights):
            raise InputError(f"The weights in {self.folder} have changed; load the model again.")

    @functools.cached_property
    def _all_tensors(self) -> dict[Path, Tensors]:
        return {path: open_tensors(path) for path in self.weights}

    @functools.cached_property
    def shards(self) -> dict[Path, Tensors]:
        """The tensors of each weight file. One that is in several belongs to the index's shard."""
        owners = {name: path for path, tensors in self._all_tensors.items() for name in tensors}
        for name, shard_name in self.weight_map.items():
            if name in self._all_tensors[self.folder / shard_name]:
                owners[name] = self.folder / shard_name
        return {
            path: {name: read for name, read in tensors.items() if owners[name] == path}
            for path, tensors in self._all_tensors.items()
        }

    @property
    def tensors(self) -> Tensors:
        """The model's tensors, from all of its weight files."""
        return {name: read for shard in self.shards.values() for name, read in shard.items()}

    def _find_shadowed_tensors(self) -> dict[str, str]:
        """Returns the entries of `weight_map` whose tensor also has a copy in a later shard."""
        if len(self.weights) == 1:
            return {}
        last = {name: path for path, tensors in self._all_tensors.items() for name in tensors}
        return {name: self.weight_map[name] for name in last if name not in self.shards[last[name]]}

    def check_no_shadowed_tensors(self) -> None:
        """Refuses shards that transformers misreads: it takes a tensor's last copy."""
        if shadowed := self._find_shadowed_tensors():
            name = min(shadowed)
            raise InputError(
                f"The index in {self.folder} assigns {name} to {shadowed[name]}, but transformers "
                "would load its copy in a later shard; remove that copy."
            )

    def compute_fingerprint(self, weights: list[Path]) -> str:
        """Returns a hash of the configuration, the tokenizer's files and `weights`."""
        self.check_unchanged()
        small_files = {
            path for pattern in _FINGERPRINT_PATTERNS for path in self.folder.glob(pattern)
        }
        digest = hashlib.sha256(b"".join(hash_files([*sorted(small_files), *weights])))
        self.check_unchanged()
        if shadowed := self._find_shadowed_tensors():  # only then does the index affect the model
            digest.update(json.dumps(shadowed, sort_keys=True).encode())
        return digest.hexdigest()

    @functools.cached_property
    def fingerprint(self) -> str:
        """A hash of the files' contents, independent of the model's name and path."""
        return self.compute_fingerprint(self.weights)

    def read_settings(self, name: str) -> dict[str, Any]:
        """The contents of the directory's JSON file `name`; empty if there is no such file."""
        return read_json(self.folder / name)


def _get_mtimes(files: list[Path]) -> list[int]:
    return [path.stat().st_mtime_ns for path in files]


def _check_no_adapter(name: str, directory: Path, is_local: bool) -> None:
    """Refuses a model with an adapter beside its weights, which transformers would apply."""
    if not (directory / ADAPTER_CONFIG).is_file():
        return
    if is_local:
        advice = (
            "Move the adapter_* files to another directory to load the weights alone. To apply "
            "the adapter, then pass peft.PeftModel.from_pretrained(base_model, "
            "adapter_directory).merge_and_unload() and the tokenizer to load_model."
        )
    else:
        advice = (
            f"Pass peft.AutoPeftModelForCausalLM.from_pretrained({name!r}).merge_and_unload() "
            "and the tokenizer to load_model."
        )
    raise InputError(f"{name} has an {ADAPTER_CONFIG}, whose adapter is not merged. {advice}")


def _report_unused_weights(directory: Path, weights: list[Path]) -> None:
    """Names the weight files in `directory` that are neither in `weights` nor a trainer's state."""
    unused = [
        path.name
        for path in sorted(set(directory.iterdir()) - set(weights))
        if path.suffix in _WEIGHT_SUFFIXES
        and not path.name.startswith(".")
        and not _TRAINER_STATE.fullmatch(path.stem)
    ]
    if unused:
        source = weights[0].name if len(weights) == 1 else "the shards in the index"
        notify(f"The model's weights are read from {source}, and not from {', '.join(unused)}.")


def _is_prefetched(name: str) -> bool:
    return name == MODEL_CARD or is_license_file(name) or is_config_file(name)


def find_checkpoint(name: str, revision: str | None) -> Checkpoint:
    """Finds the directory `name`, or else the hub's model of that name, which is downloaded once.

    The weights are the files that transformers would read. A notice names any others in a local
    directory.
    """
    is_local = Path(name).expanduser().is_dir()
    if is_local and revision is not None:
        notify(f"{name} is a directory, so the revision {revision!r} is not used.")

    def fetch_files(*files: str) -> Path:
        if is_local:
            return Path(name).expanduser()
        return download_files(name, revision, [*SMALL_FILES, *files])

    directory = fetch_files(_WEIGHT_FILES[0])
    if (directory / PENDING_DIRECTORY).is_dir():
        raise InputError(
            f"An export to {name} was interrupted; repeat it with --overwrite (overwrite=True)."
        )
    if not (directory / "config.json").is_file():
        raise InputError(f"{name} has no config.json; pass a transformers model.")
    _check_no_adapter(name, directory, is_local)
    configured = read_json(directory / "config.json").get("transformers_weights")
    for file in [configured.removesuffix(".index.json")] if configured else _WEIGHT_FILES:
        if file != _WEIGHT_FILES[0]:
            directory = fetch_files(file)
        if (directory / file).is_file():
            weight_map, shard_names = {}, [file]
            break
        if weight_map := read_json(directory / f"{file}.index.json").get("weight_map", {}):
            shard_names = sorted(set(weight_map.values()))
            directory = fetch_files(*shard_names)
            break
    else:
        raise InputError(f"{name} has no {configured or 'model.safetensors or pytorch_model.bin'}.")
    weights = [directory / shard_name for shard_name in shard_names]
    if missing := [path.name for path in weights if not path.is_file()]:
        raise InputError(f"{name} lacks {missing[0]}, which its index lists; get it again.")
    mtimes = _get_mtimes(weights)
    if is_local:
        _report_unused_weights(directory, weights)
        return Checkpoint(directory, weights, None, mtimes, weight_map, None)
    # A later export may be offline. It reports the files that are still missing then.
    with contextlib.suppress(InputError):
        download_missing_files(name, directory, revision, _is_prefetched)
    return Checkpoint(directory, weights, directory.name, mtimes, weight_map, name)


def snapshot_model(model: Any, tokenizer: Any) -> Checkpoint:
    """Saves a transformers model in a temporary directory, which lives as long as the result.

    The model then opens by the same tested path as any other, and later changes to it cannot reach
    a result or the cache.
    """
    if not hasattr(model, "save_pretrained") or not hasattr(model, "config"):
        raise InputError(
            f"Expected a hub name, a directory or a transformers model, not {model!r:.40}."
        )
    if not hasattr(tokenizer, "save_pretrained") or not hasattr(tokenizer, "encode"):
        raise InputError("A model in memory needs its tokenizer: load_model(model, tokenizer).")
    directory = tempfile.TemporaryDirectory(prefix="geoprobe-")
    try:
        for component in (model, tokenizer):
            component.save_pretrained(directory.name)
    except Exception as error:  # each class has its own reasons
        raise InputError(f"The model could not be copied ({error!r:.200}).") from error
    if not Path(directory.name, "config.json").exists():
        raise InputError(
            "The model saves only an adapter; load that with peft.PeftModel.from_pretrained, and "
            "pass model.merge_and_unload()."
        )
    return dataclasses.replace(find_checkpoint(directory.name, None), temporary=directory)


def import_torch(purpose: str) -> Any:
    """Returns the torch module. If it is missing, the error starts with the words `purpose`."""
    try:
        return importlib.import_module("torch")
    except ImportError as error:
        raise InputError(
            f'{purpose} needs geoprobe\'s torch extra; run `pip install ".[torch]"` in a clone.'
        ) from error
