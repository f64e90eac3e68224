"""Files that are written and read in pieces are those of the safetensors library."""

import pytest
import torch
from safetensors import safe_open
from safetensors import torch as library

from snugfit.training import pieces
from snugfit.training.tensor_files import open_file, save_file


@pytest.fixture
def tensors(monkeypatch):
    monkeypatch.setattr(pieces, "PIECE", 24)
    values = torch.randn(5, 7) * 9
    dtypes = [torch.bool, torch.uint8, torch.bfloat16, torch.float16, torch.int32, torch.int64, torch.float64]
    dtypes += [torch.uint16, torch.uint32, torch.uint64, torch.float8_e4m3fn, torch.float8_e5m2]
    dtypes += [torch.float8_e4m3fnuz, torch.float8_e5m2fnuz, torch.complex64]
    shapes = {"é scalar": values[0, 0], "empty": values[:0], "columns": values.T, "last rows": values[2:]}
    return shapes | {str(dtype): values.to(dtype) for dtype in dtypes}


def test_the_library_reads_what_is_written(tensors, tmp_path):
    save_file(tensors, tmp_path / "file", {"note": '"é"'})
    torch.testing.assert_close(library.load_file(tmp_path / "file"), tensors, rtol=0, atol=0)
    with safe_open(tmp_path / "file", "pt") as file:
        assert file.metadata() == {"note": '"é"'}


def test_what_the_library_writes_is_read(tensors, tmp_path):
    library.save_file({name: each.contiguous().clone() for name, each in tensors.items()}, tmp_path / "file")
    with open_file(tmp_path / "file") as file:
        torch.testing.assert_close({name: file.read(name) for name in file.shapes}, tensors, rtol=0, atol=0)
        file.read_into(transposed := torch.empty(5, 7, dtype=torch.float64).T, "columns")
    assert torch.equal(transposed, tensors["columns"].double())


def test_the_scales_of_block_formats_are_stored(tmp_path):
    save_file({"scales": torch.tensor([0.5, 4]).to(torch.float8_e8m0fnu)}, tmp_path / "file")
    with open_file(tmp_path / "file") as file:
        assert file.read("scales").float().tolist() == [0.5, 4]
