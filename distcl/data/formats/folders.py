"""One folder of images for each class."""

import unicodedata
from pathlib import Path

import numpy as np

from distcl.data.images import Pictures, image_files
from distcl.errors import InputError


def read_folders(root: Path) -> Pictures:
    files: list[Path] = []
    names: list[str] = []
    for folder in sorted(path for path in root.glob("[!.]*") if path.is_dir() and path.name != "__MACOSX"):
        found = image_files(folder)
        if not found:
            raise InputError(f"class folder {folder} has no images")
        files += found
        names += [unicodedata.normalize("NFC", folder.name)] * len(found)
    if not files:
        raise InputError(f"{root} holds no class folders, Parquet, IDX or .npz files")
    return Pictures(files, np.array(names), lambda row: str(files[row]))
