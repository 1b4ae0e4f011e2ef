"""Named datasets, downloaded once from a pinned commit and checked against a checksum."""

import dataclasses
from pathlib import Path

from geoprobe.core.errors import InputError
from geoprobe.storage.files import cache_folder

HOST = "https://raw.githubusercontent.com"


@dataclasses.dataclass(frozen=True)
class Release:
    """A folder of a repository at one commit, and the SHA-256 of each file wanted from it."""

    repository: str
    commit: str
    checksums: dict[str, str]
    folder: str = ""


DATASETS: dict[str, tuple[Release, ...]] = {
    "linzen": (
        Release(
            "facebookresearch/colorlessgreenRNNs",
            "dbffbf0f2ef86c50bac204d7a2292862e1c6036f",
            {
                "subj_agr_filtered.gold": (
                    "984be2eaf9f37812b1727ec165b2c9802fb71552684cc6a123daf96091118f5b"
                ),
                "subj_agr_filtered.text": (
                    "618f7583d6cc3942b2127e5ffb61603e0fd8b031628d574b10b9bc2930452be4"
                ),
            },
            folder="data/linzen_testset/",
        ),
    ),
    "ud-english": (
        Release(
            "UniversalDependencies/UD_English-EWT",
            "15d613d8447b3478787d4c278730a1e48a945efb",
            {
                "en_ewt-ud-dev.conllu": (
                    "531a54ff90d6ab12201c5a50c3e78e6ddac4de69abc4bce5d275d3cd29efe2b6"
                ),
                "en_ewt-ud-test.conllu": (
                    "e266e515a0a7547657ed3d90d9ba46487d6bd251f27ad4269d4e8a427c8555cd"
                ),
            },
        ),
    ),
    "ud-french": (
        Release(
            "UniversalDependencies/UD_French-GSD",
            "830e2782304af08b3cc1c9250475343e04274d81",
            {
                "fr_gsd-ud-dev.conllu": (
                    "3e7531b645e5bd6fe37bb619cdd8292e87f5937e64cd8627b4094324eb830e6b"
                ),
                "fr_gsd-ud-test.conllu": (
                    "5d1743c7a9ce2908943d4a430ed9a77755e2a8d7e32d42ee0f1d6a0b528f0be8"
                ),
            },
        ),
        Release(
            "UniversalDependencies/UD_French-ParTUT",
            "4d0c8351842f93be11b50fd08ea7b2b4b9101c01",
            {
                "fr_partut-ud-dev.conllu": (
                    "f54056949e58557663aec8b1803191c5d77c036b959b0da586a779812d7cc408"
                ),
                "fr_partut-ud-test.conllu": (
                    "4c50a65d81c7b57efc50b4d243de71a10859598d8e108c7e85279e53d8fb8528"
                ),
                "fr_partut-ud-train.conllu": (
                    "5f82ba2e93e784647d98294ff3ed46d0c2cabd9751388a4c4c01ae0ea672baec"
                ),
            },
        ),
        Release(
            "UniversalDependencies/UD_French-Rhapsodie",
            "e638b8136977e5ddd9c49ac0b99cc56b7216db33",
            {
                "fr_rhapsodie-ud-dev.conllu": (
                    "1f8853677d088585d223f9f6353c55c802904c33944a9f4adf2f9ae6de5b74bf"
                ),
                "fr_rhapsodie-ud-test.conllu": (
                    "36b374b594602cca16e6dc4ef590aae65880443d5aac3df77f48ad50d3811823"
                ),
                "fr_rhapsodie-ud-train.conllu": (
                    "702965e7b187315af9e6416f93512ffd13904e7e56593882084cb1d9726fa7ba"
                ),
            },
        ),
    ),
}


def fetch_dataset(name: str) -> list[Path]:
    """The files of a named dataset. One that is missing from the cache, or damaged, is fetched."""
    return [_fetch(name, source, file) for source in DATASETS[name] for file in source.checksums]


def _fetch(name: str, source: Release, file: str) -> Path:
    import pooch

    address = f"{HOST}/{source.repository}/{source.commit}/{source.folder}{file}"
    folder = cache_folder() / "datasets" / name
    try:
        folder.mkdir(parents=True, exist_ok=True)
    except OSError as error:
        raise InputError(
            f"Cannot create {folder}: {error.strerror}; set GEOPROBE_CACHE to a writable folder."
        ) from None
    try:
        return Path(pooch.retrieve(address, f"sha256:{source.checksums[file]}", file, folder))
    except OSError as error:  # The errors of `requests` are OSErrors too.
        cause = type(error).__name__
    except ValueError:
        cause = "its checksum differs from the pinned one"
    files = ", ".join(source.checksums)
    raise InputError(
        f"Could not download {address} ({cause}); fetch {files} from that folder by hand, and "
        f"give the path in place of the name {name!r}, as in --examples {file}."
    )
