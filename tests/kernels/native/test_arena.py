"""Packed weights in huge pages."""

import gc
import weakref

import torch

from torchmedic.kernels.native import arena


def test_weights_keep_their_values_and_a_block_goes_with_the_last_of_them(monkeypatch):
    blocks, theirs = [], arena.map_huge_pages

    def noting(size):
        blocks.append(weakref.ref(block := theirs(size)))
        return block

    monkeypatch.setattr(arena, "map_huge_pages", noting)
    weights = [torch.randn(n, 1001).bfloat16() for n in (3, 2000, 7, 20_000, 5)]
    kept = list(map(arena.Arena().keep, weights))
    assert all(map(torch.equal, kept, weights)) and kept[0] is weights[0]
    assert all(each.data_ptr() % 64 == 0 for each in kept) and len(blocks) == 2
    del kept[1:3]
    gc.collect()
    assert [block() is None for block in blocks] == [True, False]
