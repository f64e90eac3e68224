"""Compiles the device's C++, once for each version of that source and of PyTorch."""

import hashlib
import os
import subprocess
from pathlib import Path

import torch

SOURCE = Path(__file__).parent
TORCH = Path(torch.__file__).parent
COMPILER = os.environ.get("CXX", "c++")


def built_library(cache):
    digest = hashlib.sha256(f"{torch.__version__} {torch.version.git_version}".encode())
    for file in sorted([*SOURCE.glob("*.h"), *SOURCE.glob("*.cpp")]):
        digest.update(file.read_bytes())
    library = cache / f"{digest.hexdigest()[:16]}.so"
    if not library.exists():
        unfinished = library.with_suffix(f".{os.getpid()}")  # other test processes may be building too
        options = ["-std=c++20", "-shared", "-fPIC", "-DAT_PER_OPERATOR_HEADERS"]
        options += ["-isystem", TORCH / "include", "-L", TORCH / "lib"]
        subprocess.run(
            [COMPILER, *options, SOURCE / "library.cpp", "-lc10", "-ltorch_cpu", "-o", unfinished], check=True
        )
        unfinished.replace(library)
    return library
