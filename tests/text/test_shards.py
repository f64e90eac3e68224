import random
import re
from pathlib import Path

import pytest
from tensorboard.summary.writer.record_writer import RecordWriter

from snugfit.errors import InputError
from snugfit.text.records import read_records, write_records
from snugfit.text.subword_learning import learn_subwords
from snugfit.text.subwords import EOS, Subwords, split_words

REAL = Path(__file__).parents[3] / "shared" / "data" / "t2t_shards"
# inputs [5, 300, 1] and targets [7, 1], field by field as in TensorFlow's example.proto
EXAMPLE = bytes.fromhex(
    "0a27 0a12 0a06696e70757473 1208 1a06 0a0405ac0201 0a11 0a0774617267657473 1206 1a04 0a020701"
)
RECORD_BYTES = len(EXAMPLE) + 16


def by_tensorboard(path, *payloads):
    with path.open("wb") as file:
        for payload in payloads:
            RecordWriter(file).write(payload)
    return path


def test_records_are_those_of_another_writer(tmp_path):
    theirs = by_tensorboard(tmp_path / "theirs", EXAMPLE, EXAMPLE)
    assert list(read_records(theirs, 301)) == [([5, 300, 1], [7, 1])] * 2
    write_records(tmp_path / "ours", read_records(theirs, 301))
    assert (tmp_path / "ours").read_bytes() == theirs.read_bytes()


def test_any_cut_or_changed_byte_is_refused_with_its_file_and_offset(tmp_path):
    path = by_tensorboard(tmp_path / "shard", EXAMPLE, EXAMPLE)
    whole = path.read_bytes()
    for place in range(RECORD_BYTES + 1, len(whole)):
        changed = whole[:place] + bytes([whole[place] ^ 1]) + whole[place + 1 :]
        for damaged, cause in ((whole[:place], "truncated"), (changed, "checksum")):
            path.write_bytes(damaged)
            with pytest.raises(InputError, match=f"{re.escape(str(path))}.*offset {RECORD_BYTES} .*{cause}"):
                list(read_records(path, 301))


@pytest.mark.parametrize(
    ("payload", "cause"),
    [
        (EXAMPLE, "id 300, beyond the vocabulary of 300"),
        (b"", "no ids named 'inputs'"),
        (b"\xff", "not a tf.Example"),
    ],
)
def test_a_sound_record_with_the_wrong_contents(tmp_path, payload, cause):
    with pytest.raises(InputError, match=cause):
        list(read_records(by_tensorboard(tmp_path / "shard", payload), 300))


@pytest.mark.skipif(not REAL.exists(), reason="needs Tensor2Tensor's own shards")
def test_real_shards_decode_and_encode_to_the_same_ids():
    subwords = Subwords.read(next(REAL.glob("vocab.*")))
    rows = [
        ids for shard in REAL.glob("*-of-*") for pair in read_records(shard, len(subwords)) for ids in pair
    ]
    assert len(rows) == 40 and len(subwords) == 33288
    assert all([*subwords.encode(subwords.decode(ids)), EOS] == ids for ids in rows)
    assert any(" the " in subwords.decode(ids) for ids in rows)


def test_words_are_split_where_letters_and_numbers_end():
    assert split_words(" Dude - that's  so_cool9 ok") == [
        " ",
        "Dude",
        " - ",
        "that",
        "'",
        "s",
        "  ",
        "so",
        "_",
        "cool9",
        "ok",
    ]


def test_any_text_survives_a_vocabulary_and_its_file(tmp_path):
    chance = random.Random(0)
    learned = learn_subwords(['the cat\'s \\_u \r\u2028 "cats" '] * 3, 60)
    (tmp_path / "vocab").write_bytes(("\ufeff" + learned.as_text().replace("\n", "\r\n")).encode())
    subwords = Subwords.read(tmp_path / "vocab")
    assert subwords.subwords == learned.subwords and len(subwords.encode("the cat")) == 2
    for _ in range(300):
        text = "".join(chance.choices([*"ab1 _\\u;\n\r\t'é世😀", "cat", "<EOS>"], k=chance.randint(0, 12)))
        assert subwords.decode(subwords.encode(text)) == text and min(subwords.encode(text), default=2) > EOS


def test_a_number_that_is_no_character_is_marked():
    subwords = learn_subwords([], 1)
    assert len(subwords) == 24 and not subwords.has_words  # as in the report of empty shards
    for number in ("55296", "9" * 5000):
        assert subwords.decode(map(subwords.subwords.index, f"\\{number};_")) == "\u3013"


def test_a_chosen_subword_takes_its_count_from_its_prefixes():
    learned = learn_subwords(["the cat sat on the mat", "the cats sat at that", "hat"] * 2, 38).subwords
    assert learned[2:13] == ["the_", "_", "sat_", "hat_", "cat", "at_", "t", "s", "o", "n", "m"]


def test_a_vocabulary_comes_near_its_size():
    chance = random.Random(0)
    words = ["".join(chance.choices("abcdefgh", k=chance.randint(2, 6))) for _ in range(300)]
    text = " ".join(chance.choices(words, [1 / rank for rank in range(1, 301)], k=20000))
    assert len(learn_subwords([text], 150)) == pytest.approx(150, rel=0.03)


@pytest.mark.parametrize(
    ("text", "cause"), [("", "does not begin"), ("'<pad>'\n'<EOS>'\n'a_'\n", "cut short")]
)
def test_a_bad_vocabulary(text, cause):
    with pytest.raises(InputError, match=cause):
        Subwords.parse(text.splitlines(), "vocab")
