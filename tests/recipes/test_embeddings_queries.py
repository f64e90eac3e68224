import gzip
import os
import pickle
import random
import re
import struct
import tarfile
from pathlib import Path

import numpy as np
import pytest

from snugfit.recipes.embeddings.vector_files import open_vectors
from tests.recipes.corpus import write

WORDS = ["the", "Paris", "café", "####", "The", "a\u00a0b", "\x85", *(f"w{number}" for number in range(9))]
MATRIX = np.random.default_rng(0).normal(size=(len(WORDS), 3)).astype(np.float32)


@pytest.fixture
def theirs(cli):
    vectors = pytest.importorskip("gensim.models").KeyedVectors(3)
    vectors.add_vectors(WORDS, MATRIX)
    vectors.save_word2vec_format("vectors.txt")
    return vectors


def python_2_pickle():
    """What cPickle wrote for Polyglot: `str` for names and data, and here for the words too."""

    def string(data):
        return b"T" + struct.pack("<i", len(data)) + data

    words = b"(" + b"".join(string(word.encode()) for word in WORDS) + b"t"
    empty = b"cnumpy.core.multiarray\n_reconstruct\ncnumpy\nndarray\nK\x00\x85U\x01b\x87R"
    dtype = b"cnumpy\ndtype\nU\x02f4K\x00K\x01\x87R(K\x03U\x01<NNNJ\xff\xff\xff\xffJ\xff\xff\xff\xffK\x00tb"
    state = b"(K\x01K%cK\x03\x86" % len(WORDS) + dtype + b"\x89" + string(MATRIX.tobytes()) + b"tb"
    return b"\x80\x02" + words + empty + state + b"\x86."


def test_each_format_gives_the_same_vectors(theirs):
    theirs.save_word2vec_format("glove.txt", write_header=False)
    theirs.save_word2vec_format("vectors.bin", binary=True)
    theirs.save_word2vec_format("vectors.bin.gz", binary=True)
    text = Path("vectors.txt").read_bytes()
    assert np.array_equal(pickle.loads(python_2_pickle(), encoding="latin1")[1], MATRIX)
    files = {
        "saved é.vec": b"\xef\xbb\xbf" + text.replace(b"\n", b" \r\n\r\n"),
        "glove.gz": gzip.compress(Path("glove.txt").read_bytes()),
        "old.pkl": python_2_pickle(),
        "counted.pkl": pickle.dumps(((WORDS, list(np.arange(16))), np.asfortranarray(MATRIX, ">f8")), 4),
        **{f"{protocol}.pickle": pickle.dumps((WORDS, MATRIX), protocol) for protocol in (0, 2, 5)},
    }
    for name, data in files.items():
        Path(name).write_bytes(data)
    with tarfile.open("embeddings_pkl.tar.bz2", "w:bz2") as archive:
        archive.add("old.pkl")
    for name in (*files, ".", "glove.txt", "vectors.bin", "vectors.bin.gz", "embeddings_pkl.tar.bz2"):
        found = open_vectors(Path(name), "utf-8")
        assert found.words == WORDS and np.array_equal(found.matrix, MATRIX), name


def test_a_glove_word_may_have_spaces(cli):
    write("glove.txt", ["a 1 2", ". . . 3 4"])
    assert open_vectors(Path("glove.txt"), "utf-8").words == ["a", ". . ."]


def test_a_pickle_runs_no_code(cli):
    class MakesAFolder:
        def __reduce__(self):
            return os.mkdir, ("made",)

    Path("v.pkl").write_bytes(pickle.dumps((WORDS, MakesAFolder())))
    cli.attempt("embeddings neighbors v.pkl the").assert_refused("asks to run", "mkdir")
    assert not Path("made").exists()


@pytest.mark.parametrize(
    ("name", "data", "cause"),
    [
        ("v.txt", b"", "no vectors"),
        ("v.txt", b"3 2\na 1 2\nb 3 4\n", "2 vectors, but its first line says 3"),
        ("v.txt", b"2 2\na 1 2\nb 3\n", "line 3: this is not a word and 2 numbers"),
        ("v.txt", b"a 1 2\nb 3 x\n", "line 2"),
        ("v.txt", b"a 1 2\nb 3 4 5\n", "line 2"),
        ("v.txt", b"a 1 2\nb nan 4\n", "'b' is not finite"),
        ("v.model", pickle.dumps((WORDS, MATRIX)), "must end in .bin"),
        ("v.bin", b"999999999999 2\na 12345678b 1234", "1 vectors, but its first line says"),
        ("v.bin", b"a 1 2\n", "two counts"),
        ("v.pkl", python_2_pickle()[:-30], "truncated"),
        ("v.pkl", pickle.dumps((WORDS[1:], MATRIX)), "15 words and 16 vectors"),
        ("v.pkl", pickle.dumps((WORDS, MATRIX.astype(object))), "real numbers"),
        ("v.tar.bz2", b"text", "damaged"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_damaged_file_is_refused_with_the_cause(cli, name, data, cause):
    Path(name).write_bytes(data)
    cli.attempt(f"embeddings neighbors {name} a").assert_refused(name, cause)


def test_neighbours_are_gensims(cli, theirs):
    def nearest(arguments):
        lines = cli.succeed(f"embeddings neighbors vectors.txt {arguments}").out.split("\n")[:-1]
        return [
            (word, pytest.approx(float(figure), abs=1e-4)) for word, figure in (x.split("\t") for x in lines)
        ]

    def shown(pairs):
        return [(word.replace("\x85", r"\x85"), figure) for word, figure in pairs]

    assert nearest("The") == shown(theirs.most_similar("The"))
    distances = zip(WORDS, np.linalg.norm(MATRIX - MATRIX[0], axis=1), strict=True)
    assert nearest("the --metric euclidean --top 99") == shown(
        sorted(distances, key=lambda pair: pair[1])[1:]
    )
    for missing, used in (("paris", "Paris"), ("THE", "the"), ("1999", "####")):
        assert nearest(missing) == shown(theirs.most_similar(used))
        assert f"neighbours of '{used}'" in cli.succeed(f"embeddings neighbors . {missing}").err
    cli.attempt("embeddings neighbors . cafe").assert_refused("'cafe' is not among the 16 words", "café")


ASKED = ["THE", "paris", "café", "absent", *WORDS[7:]]


def test_spearman_is_gensims_in_each_layout(cli, theirs):
    chance = random.Random(0)
    rows = [(*chance.sample(ASKED, 2), str(chance.randrange(5))) for _ in range(50)]
    write("pairs.tsv", ["# a comment", *map("\t".join, rows)])
    write("pairs.csv", ["\ufeffWord 1,Word 2,Human (mean)\r", *(",".join(row) + "\r\n" for row in rows)])
    write("simlex.txt", ["word1 word2 POS score SD", *(f"{a} {b} N {score} 9" for a, b, score in rows)])
    _, (spearman, _), missing = theirs.evaluate_word_pairs("pairs.tsv")
    expected = f"Spearman {spearman:.4f}, covering {100 - missing:.1f}%: {50 - missing / 2:.0f} of 50 pairs\n"
    for name in ("pairs.tsv", "pairs.csv", "simlex.txt"):
        result = cli.succeed(f"embeddings evaluate vectors.txt {name}")
        assert result.out == expected and ("taken for a header" in result.err) == (name != "pairs.tsv")


def test_analogies_are_gensims(cli, theirs):
    chance = random.Random(0)
    questions = [" ".join(chance.sample(ASKED, 4)) for _ in range(300)]
    write("questions.txt", [": first", *questions[:200], ": second", *questions[200:], ": third", "a b c d"])
    write("bare.txt", questions)
    first, second, _, total = theirs.evaluate_word_analogies("questions.txt")[1]
    expected = [
        (str(len(part["correct"])), str(len(part["correct"] + part["incorrect"])))
        for part in (total, first, second)
    ]
    figures = r"\((\d+) right\), covering [\d.]+%: (\d+)"
    said = cli.succeed("embeddings evaluate vectors.txt questions.txt").out
    assert re.findall(figures, said) == expected and "third: unknown" in said and total["correct"]
    assert re.findall(figures, cli.succeed("embeddings evaluate vectors.txt bare.txt").out) == expected[:1]


@pytest.mark.parametrize(
    ("lines", "cause"),
    [
        (["# nothing"], "no word pairs"),
        (["w1 w2 1", "w1 w3", "w2 w3 2"], "line 2"),
        ([": first", "w1 w2 w3"], "line 2: an analogy has four words"),
        (["x y 1", "w1 w2 2"], "1 of 2 pairs"),
        (["w1 w2 1", "w1 w3 1"], "nothing can be ranked"),
        (["w1 w2 w3 x"], "0 of 1 questions"),
    ],
)
def test_a_test_that_cannot_be_scored_is_refused(cli, theirs, lines, cause):
    write("test.txt", lines)
    cli.attempt("embeddings evaluate vectors.txt test.txt").assert_refused("test.txt", cause)
