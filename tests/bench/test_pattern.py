import lzma

import numpy as np
import pytest

from emberfs.bench.pattern import BLOCK_BYTES, Pattern, WrongDataError, block_numbers

SEEDS = range(4)


def made(seed, numbers):
    data = memoryview(bytearray(len(numbers) * BLOCK_BYTES))
    Pattern(seed).fill(data, numbers)
    return data


@pytest.mark.parametrize("seed", SEEDS)
def test_blocks_verify_in_any_order_and_only_under_their_own_numbers(seed):
    blocks = np.frombuffer(made(seed, np.arange(64)), np.uint8).reshape(64, -1)
    numbers = np.array([63, 0, 7, 7, 31])
    picked = memoryview(blocks[numbers].tobytes())
    Pattern(seed).verify(picked, numbers, "f")
    for distance in (1, *(1 << bit for bit in range(1, 33))):
        with pytest.raises(WrongDataError):
            Pattern(seed).verify(picked[:BLOCK_BYTES], numbers[:1] + distance, "f")


@pytest.mark.parametrize("shift", [1, 8, 512, BLOCK_BYTES - 1])
def test_data_from_a_shifted_offset_is_caught(shift):
    data = bytes(made(0, np.arange(2)))[shift : shift + BLOCK_BYTES]
    with pytest.raises(WrongDataError):
        Pattern(0).verify(memoryview(data), np.arange(1), "f")


def test_every_flipped_bit_is_caught():
    pattern, numbers = Pattern(0), np.array([5])
    data = made(0, numbers)
    for bit in range(BLOCK_BYTES * 8):
        data[bit // 8] ^= 1 << bit % 8
        with pytest.raises(WrongDataError):
            pattern.verify(data, numbers, "f")
        data[bit // 8] ^= 1 << bit % 8
    pattern.verify(data, numbers, "f")


@pytest.mark.parametrize("seed", SEEDS)
@pytest.mark.parametrize("size", [8, 512, BLOCK_BYTES])
def test_zeros_are_caught_and_located(seed, size):
    numbers = block_numbers(1 << 33, 4 * BLOCK_BYTES)
    data = made(seed, numbers)
    data[2 * BLOCK_BYTES : 2 * BLOCK_BYTES + size] = bytes(size)
    with pytest.raises(WrongDataError, match=f"offset {(1 << 33) + 2 * BLOCK_BYTES}$"):
        Pattern(seed).verify(data, numbers, "f")


def test_sectors_swapped_within_a_block_are_caught():
    data = bytes(made(0, np.arange(1)))
    with pytest.raises(WrongDataError):
        Pattern(0).verify(memoryview(data[512:] + data[:512]), np.arange(1), "f")


def test_another_runs_data_and_short_data_are_caught():
    numbers = np.arange(2)
    with pytest.raises(WrongDataError):
        Pattern(1).verify(made(0, numbers), numbers, "f")
    with pytest.raises(WrongDataError, match="4096 bytes instead of 8192"):
        Pattern(0).verify(made(0, numbers)[:BLOCK_BYTES], numbers, "f")


def test_the_pattern_does_not_compress():
    data = made(0, np.arange(256))
    assert len(lzma.compress(data)) > 0.99 * len(data)
