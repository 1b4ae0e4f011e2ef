"""Lists the files that belong to a model beside its weights: configuration, licence and code."""

import json
import re
from pathlib import Path
from typing import Any

from geoprobe.core.errors import InputError

MODEL_CARD = "README.md"
ADAPTER_CONFIG = "adapter_config.json"

CONFIG_FILES = [
    "config.json",
    "generation_config.json",
    "tokenizer_config.json",
    "processor_config.json",
    "preprocessor_config.json",
    "video_preprocessor_config.json",
    "audio_tokenizer_config.json",
    "hf_quant_config.json",
]
"""The JSON files of options. An `auto_map` in one of them names Python modules."""

_CHAT_TEMPLATE = re.compile(r"chat_template\.(jinja|json)|additional_chat_templates/[^/]+\.jinja")
_TOKENIZER_FILE = re.compile(
    r"(tokenizer|special_tokens_map|added_tokens|vocab|tekken)\.json|merges\.txt"
    r"|tokenizer\.model(\.v\w+)?|tiktoken\.model|[^/.][^/]*\.tiktoken"
)
# Only an upper-case name may have other words, as in LICENSE-MODEL: license_plates.txt is data.
_LICENSE_WORDS = "LICEN[CS]E|COPYING|NOTICE|USE_POLICY"
_LICENSE_FILE = re.compile(
    rf"((?i:{_LICENSE_WORDS})|([A-Z]+[-_])*({_LICENSE_WORDS})([-_][A-Z\d]+(\.\d+)?)*)"
    r"(?i:\.(txt|md|rst|pdf))?"
)
_LOCAL_CLASS_REFERENCE = re.compile(r"((?:[\w-]+/)*[\w-]+)\.\w+")

ENTRY_FILES = [
    "pytorch_model.bin.index.json",
    "pytorch_model.bin",
    "model.safetensors.index.json",
    "model.safetensors",
    ADAPTER_CONFIG,
    "config.json",
]
"""The files from which a loader starts. A directory with none of them does not load.

Each takes precedence over those before it, so removing them in this order exposes no other model.
"""


def read_json(path: Path) -> dict[str, Any]:
    """Returns the JSON object in `path`, or an empty one if there is no such file."""
    try:
        return dict(json.loads(path.read_bytes())) if path.is_file() else {}
    except (ValueError, TypeError) as error:
        raise InputError(f"{path} is damaged ({error}); download or save it again.") from error


def list_files(directory: Path) -> list[str]:
    """Returns the relative paths of the top-level files and chat templates in `directory`."""
    paths = [*directory.iterdir(), *directory.glob("additional_chat_templates/*")]
    return sorted(path.relative_to(directory).as_posix() for path in paths if path.is_file())


def is_license_file(name: str) -> bool:
    """Whether the relative path `name` is that of a licence, a legal notice or a use policy."""
    return bool(_LICENSE_FILE.fullmatch(name))


def is_config_file(name: str) -> bool:
    """Whether the relative path `name` configures a model, its tokenizer or its chat template."""
    return name in CONFIG_FILES or any(
        pattern.fullmatch(name) for pattern in (_TOKENIZER_FILE, _CHAT_TEMPLATE)
    )


def is_loader_input(name: str) -> bool:
    """Whether a file at the relative path `name` can change the model that its directory loads."""
    is_shard = re.fullmatch(r"model-\d+-of-\d+\.safetensors", name)
    return name in ENTRY_FILES or is_config_file(name) or bool(is_shard)


def list_vocabulary_files(directory: Path) -> list[str]:
    """Returns the files in `directory` that the class of its tokenizer reads, such as vocab.txt."""
    import transformers

    tokenizer = transformers.AutoTokenizer.from_pretrained(
        directory, trust_remote_code=False, mistral_format=False
    )
    versioned = read_json(directory / "tokenizer_config.json").get("fast_tokenizer_files", [])
    names = {*tokenizer.vocab_files_names.values(), *versioned}
    return [name for name in list_files(directory) if name in names]


def list_auto_map_modules(config: dict[str, Any]) -> list[str]:
    """Returns the Python files that `config["auto_map"]` names, except in other repositories."""
    auto_map = config.get("auto_map") or {}
    # A tokenizer's entry is a pair of classes, which old files give without the mapping.
    entries = auto_map.values() if isinstance(auto_map, dict) else [auto_map]
    references = []
    for entry in entries:
        references += entry if isinstance(entry, list) else [entry]
    matches = (_LOCAL_CLASS_REFERENCE.fullmatch(r) for r in references if r and "--" not in r)
    return sorted({f"{match[1]}.py" for match in matches if match})


def list_code_files(directory: Path, modules: list[str]) -> list[str] | None:
    """Returns `modules` and their transitive relative imports, without running any of them.

    Returns None if one of those files is not in `directory`.
    """
    from transformers.dynamic_module_utils import get_relative_import_files

    paths = {directory / module for module in modules}
    try:
        for module in modules:
            paths.update(map(Path, get_relative_import_files(directory / module)))
    except FileNotFoundError:
        return None
    names = [path.relative_to(directory) for path in paths if path.is_relative_to(directory)]
    if len(names) < len(paths) or any(".." in name.parts for name in names):
        return None
    return sorted(name.as_posix() for name in names)
