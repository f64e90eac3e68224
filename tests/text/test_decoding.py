"""Every reader of users' text says what a file is, and names --encoding only where that could help."""

import bz2
import gzip
import io
import lzma
import random
import tarfile
import zipfile

import numpy as np
import pytest

from snugfit.errors import InputError
from snugfit.recipes.embeddings.evaluation_files import read_test
from snugfit.recipes.embeddings.vector_files import open_vectors
from snugfit.text.files import read_text
from snugfit.text.lines import read_lines
from snugfit.text.sentences import Corpus
from snugfit.text.subwords import Subwords

TEXT = "café 1 2\n" * 2000
DATA = TEXT.encode()

every_reader = pytest.mark.parametrize(
    "read",
    [
        read_text,
        read_test,
        open_vectors,
        lambda path, encoding: list(read_lines(path, encoding)),
        lambda path, encoding: list(Corpus("", [path], encoding).pieces(lambda *_: None)),
    ],
    ids=["text", "evaluation", "vectors", "lines", "corpus"],
)


def zipped():
    with zipfile.ZipFile(data := io.BytesIO(), "w") as archive:
        archive.writestr("a.txt", DATA)
    return data.getvalue()


NOT_TEXT = [
    (gzip.compress(DATA, mtime=0), "gzip"),
    (bz2.compress(DATA), "bzip2"),
    (lzma.compress(DATA), "xz"),
    (zipped(), "zip archive"),
    (tarfile.TarInfo("a.txt").tobuf() + DATA, "tar archive"),
    (random.Random(0).randbytes(5000), "binary"),
    (np.linspace(0, 1, 500, dtype=np.float32).tobytes(), "binary"),
    (b"\x89PNG\r\n\x1a\n\0\0\0\rIHDR\0\0\0\x01\0\0\0\x01\x08\x06\0\0\0", "binary"),
    (bytes(100), "binary"),
    (DATA[:100] + bytes(20) + DATA[100:], "damaged"),
    (DATA + bytes(512) + DATA, "damaged"),
]


@every_reader
def test_what_is_not_text_gets_no_advice_about_encodings(tmp_path, read):
    for data, kind in NOT_TEXT:
        (tmp_path / "given").write_bytes(data)
        with pytest.raises(InputError, match=f"given is .*{kind}") as refusal:
            read(tmp_path / "given", "utf-8")
        assert "--encoding" not in str(refusal.value)


@every_reader
def test_text_in_another_encoding_gets_advice_that_works(tmp_path, read):
    for encoding in ("cp1252", "utf-16", "utf-16-le", "utf-16-be", "utf-32"):
        (tmp_path / "given").write_bytes(TEXT.encode(encoding))
        with pytest.raises(InputError, match=r"given .*--encoding"):
            read(tmp_path / "given", "utf-8")
        assert read(tmp_path / "given", encoding)


def test_an_encoding_that_accepts_any_bytes_does_not_let_a_compressed_file_through(tmp_path):
    (tmp_path / "given").write_bytes(bz2.compress(DATA))
    with pytest.raises(InputError, match="bzip2"):
        read_text(tmp_path / "given", "latin-1")


def test_a_file_that_encoding_does_not_apply_to_is_to_be_saved_again(tmp_path):
    (tmp_path / "given").write_bytes(TEXT.encode("cp1252"))
    with pytest.raises(InputError, match=r"save it as UTF-8\.$"):
        Subwords.read(tmp_path / "given")
