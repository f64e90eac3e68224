import gzip
import tracemalloc
from itertools import chain, count

import pytest

from snugfit.errors import InputError
from snugfit.text import sentences
from snugfit.text.sentences import Corpus, count_words

CLEAN = "the café opens\nat nine\n"


def sentences_of(*files, encoding="utf-8", advance=lambda done, total: None):
    found = [[]]
    for words, ends in Corpus("corpus", files, encoding).pieces(advance):
        found[-1] += words
        found += [[]] * ends
    return [" ".join(words) for words in found if words]


@pytest.mark.parametrize(
    ("name", "data"),
    [
        ("marked", f"\ufeff{CLEAN}".replace("\n", "\r\n").encode()),
        ("old mac", CLEAN.replace("\n", "\r").encode()),
        ("loose", "\n the\tcafé  opens \n\n\n\ufeffat nine".encode()),
        ("zipped é.GZ", gzip.compress(CLEAN.encode(), mtime=0)),
    ],
)
def test_a_file_as_people_save_it(tmp_path, name, data):
    (tmp_path / name).write_bytes(data)
    assert sentences_of(tmp_path / name, tmp_path / name) == CLEAN.splitlines() * 2


@pytest.mark.parametrize("size", range(7, 12))
def test_a_long_line_is_read_in_pieces_with_its_words_whole(tmp_path, monkeypatch, size):
    monkeypatch.setattr(sentences, "_PIECE_CHARACTERS", size)
    lines = [" ".join(str(7**power % 10**6) for power in range(40)), "end"]
    (tmp_path / "text").write_text("\n".join(lines))
    reports = []
    assert sentences_of(tmp_path / "text", advance=lambda *report: reports.append(report)) == lines
    assert reports[-1] == ((tmp_path / "text").stat().st_size,) * 2


@pytest.mark.parametrize(
    ("name", "data", "cause"),
    [
        ("cut.gz", gzip.compress(CLEAN.encode(), mtime=0)[:-9], "truncated"),
        ("plain.gz", CLEAN.encode(), "not gzipped"),
        ("latin", CLEAN.encode("latin-1"), "--encoding"),
        ("wide", "the end".encode("utf-16-le"), "NUL"),
        ("unspaced", b"x" * 70_000, "tokenise"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_what_is_not_a_corpus_is_refused_by_name(tmp_path, name, data, cause):
    (tmp_path / name).write_bytes(data)
    with pytest.raises(InputError, match=f"{name}.*{cause}"):
        sentences_of(tmp_path / name)


def test_counting_keeps_the_common_words_in_bounded_memory():
    def peak(lines):
        rare = map(str, count())
        pieces = chain([(["the"], True)] * 2, ((["the", next(rare), next(rare)], True) for _ in range(lines)))
        tracemalloc.start()
        assert count_words(pieces, 500)["the"] == lines + 2
        highest = tracemalloc.get_traced_memory()[1]
        tracemalloc.stop()
        return highest

    assert peak(10_000) < 2 * peak(1_000)
