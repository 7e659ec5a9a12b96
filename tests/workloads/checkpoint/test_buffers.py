"""CPU tensors as the client's buffers."""

import pytest
import torch

GRID = torch.arange(12.0).reshape(3, 4)


@pytest.mark.parametrize(
    "tensor",
    [
        GRID,
        GRID.bfloat16(),
        GRID.bool(),
        GRID.clone().requires_grad_(),
        GRID[1:],
        GRID[1, 1],
        GRID[1:2, 1],
        GRID[:0, 1],
    ],
    ids=["float32", "bfloat16", "bool", "grad", "offset", "scalar", "lone", "empty"],
)
def test_a_tensor_is_written_from_and_read_into(fs, root, tensor):
    fs.mkdir(root)
    out = torch.zeros(tensor.shape, dtype=tensor.dtype)
    with fs.open(f"{root}/tensor", "w+b") as file:
        assert file.write(tensor) == tensor.nbytes
        assert file.readinto_ranges(out, [0], [tensor.nbytes]) == tensor.nbytes
    assert torch.equal(out, tensor)
    out.resize_(100)


@pytest.mark.parametrize(
    ("tensor", "remedy"),
    [
        (GRID.bfloat16().T, "C-contiguous"),
        (GRID.cfloat().conj(), "resolve_conj"),
        (GRID.to("meta"), "dense CPU tensor"),
        (GRID.to_sparse(), "dense CPU tensor"),
    ],
    ids=["transposed", "conjugate", "elsewhere", "sparse"],
)
def test_a_tensor_that_is_not_plain_memory_is_refused(fs, root, tensor, remedy):
    with pytest.raises((TypeError, ValueError), match=remedy):
        fs.write_files({f"{root}/tensor": tensor})
