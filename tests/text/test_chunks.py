from collections import Counter

import numpy as np
import pytest
from transformers import AutoTokenizer

from snugfit.errors import InputError
from snugfit.text import chunks
from snugfit.text.archives import read_archive, write_archive
from snugfit.text.chunks import Encoder, read_chunks
from snugfit.text.windows import Windows
from tests.commands import TEXT

BYTES = Encoder(lambda text: list(text.encode()), end_of_text=0, vocabulary_size=256)


def chunks_of(folder, texts, encoder=BYTES, combine=5):
    files = [folder / f"{n}.txt" for n in range(len(texts))]
    for file, text in zip(files, texts, strict=True):
        file.write_text(text, encoding="utf-8")
    return [chunk.tolist() for chunk in read_chunks(files, encoder, combine=combine, encoding="utf-8")]


def test_files_join_until_they_reach_combine(tmp_path):
    found = chunks_of(tmp_path, ["ab", "", "cde", "long enough", "\n", "z"])
    assert list(map(bytes, found)) == [b"ab\0cde", b"long enough", b"z\0"]


@pytest.mark.parametrize("start", ["", "_"], ids=["plain", "marks the start of a text"])
def test_a_text_encoded_in_pieces_has_the_tokens_of_the_whole(tmp_path, tiny_model, monkeypatch, start):
    monkeypatch.setattr(chunks, "_PIECE_CHARACTERS", 100)
    tokenizer = AutoTokenizer.from_pretrained(tiny_model)
    encoder = Encoder(lambda text: tokenizer.encode(start + text) if text else [], 0, 300)
    assert chunks_of(tmp_path, [TEXT], encoder) == [encoder.encode(TEXT)]


def test_windows_are_uniform_and_never_cross_chunks():
    windows = Windows([np.arange(4), np.arange(10, 12), np.arange(20, 23)], 3)
    counts = Counter(map(tuple, windows.draw(3000, np.random.default_rng(0)).tolist()))
    assert set(counts) == {(0, 1, 2), (1, 2, 3), (20, 21, 22)}
    assert all(900 < count < 1100 for count in counts.values())


def test_an_archive_is_what_numpy_reads_and_writes(tmp_path):
    written = [np.arange(n, n + 3) for n in range(12)]
    write_archive(tmp_path / "ours.npz", written)
    with np.load(tmp_path / "ours.npz") as archive:
        assert archive["arr_11"].tolist() == [11, 12, 13]
    np.savez_compressed(tmp_path / "theirs.npz", *written)
    np.testing.assert_array_equal(read_archive(tmp_path / "theirs.npz", 20), written)


@pytest.mark.parametrize(
    ("chunk", "complaint"),
    [
        (np.array([1, 20]), "ids from 1 to 20"),
        (np.array([-1, 2]), "ids from -1 to 2"),
        (np.array([1.5]), "float64"),
        (np.zeros((2, 2), int), "2-D"),
        (np.array([print], object), "cannot be read"),
    ],
)
def test_an_archive_of_anything_but_the_models_ids_is_refused(tmp_path, chunk, complaint):
    np.savez(tmp_path / "bad.npz", chunk)
    with pytest.raises(InputError, match=complaint):
        read_archive(tmp_path / "bad.npz", 20)


def test_a_cut_archive_is_refused(tmp_path):
    write_archive(path := tmp_path / "cut.npz", [np.arange(1000)])
    path.write_bytes(path.read_bytes()[:-100])
    with pytest.raises(InputError, match=r"cut\.npz cannot be read"):
        read_archive(path, 1000)
