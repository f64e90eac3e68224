import pytest

from snugfit.errors import InputError
from snugfit.text.files import find_files, read_text


@pytest.fixture
def folder(tmp_path):
    folder = tmp_path / "données [1]"
    for name in ("b.txt", "a.md", "deep/c.txt", ".DS_Store", ".git/HEAD", "run/config.json"):
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).touch()
    return folder


def names(files):
    return [file.name for file in files]


def test_a_folder_is_read_recursively_without_hidden_files_or_the_output(folder):
    assert names(find_files(str(folder), excluding=folder / "run")) == ["a.md", "b.txt", "c.txt"]


def test_a_glob_may_be_absolute_and_recursive(folder):
    assert names(find_files(str(folder.parent / "**" / "*.txt"))) == ["b.txt", "c.txt"]


def test_no_match_is_refused(tmp_path):
    with pytest.raises(InputError, match="no such file"):
        find_files(str(tmp_path / "*.txt"))
    with pytest.raises(InputError, match="0 files"):
        find_files(str(tmp_path))


@pytest.mark.parametrize("ending", ["\n", "\r\n", "\r"])
@pytest.mark.parametrize(
    ("saved_as", "read_as"),
    [("utf-8", "utf-8"), ("utf-8-sig", "utf-8"), ("utf-16", "utf-16"), ("cp1252", "cp1252")],
)
def test_marks_and_line_endings_change_nothing(tmp_path, ending, saved_as, read_as):
    (tmp_path / "text").write_bytes(f"café{ending}{ending}end".encode(saved_as))
    assert read_text(tmp_path / "text", read_as) == "café\n\nend"


@pytest.mark.parametrize(
    "data", ["café".encode("cp1252"), "cafe".encode("utf-16"), "cafe".encode("utf-16-le")]
)
def test_another_encoding_is_refused_with_the_file_and_the_flag(tmp_path, data):
    (tmp_path / "old.txt").write_bytes(data)
    with pytest.raises(InputError, match=r"old\.txt.*--encoding"):
        read_text(tmp_path / "old.txt", "utf-8")
