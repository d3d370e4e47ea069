"""Adds a step's gradients in one fixed order, whichever rank has computed each.

The batches are the leaves of a binary tree. A rank has a run of neighbouring leaves, and adds up the whole subtrees
within it as it goes. Those partial sums are then exchanged, and the rest of the same tree is added.
"""

from collections.abc import Iterator, Sequence
from typing import NamedTuple

import torch
import torch.distributed as dist
from torch import Tensor

from trainrig_ddp.transport import for_transport

_BUCKET_BYTES = 16 * 2**20

Terms = list[Tensor | None]
"""A tensor for each parameter, or None where it has no gradient."""


class _Subtree(NamedTuple):
    start: int
    size: int
    terms: Terms


class Tree:
    def __init__(self) -> None:
        self.subtrees: list[_Subtree] = []

    def add(self, start: int, terms: Terms, size: int = 1) -> None:
        """From left to right. The tensors become the tree's own."""
        while self.subtrees and self.subtrees[-1].size == size and start // size % 2:
            start, _, left = self.subtrees.pop()
            size, terms = 2 * size, _added(left, terms)
        self.subtrees.append(_Subtree(start, size, terms))

    def total(self) -> Terms:
        terms = self.subtrees.pop().terms
        while self.subtrees:
            terms = _added(self.subtrees.pop().terms, terms)
        return terms


def _added(left: Terms, right: Terms) -> Terms:
    pairs = [(one, other) for one, other in zip(left, right, strict=True) if one is not None and other is not None]
    if pairs:
        torch._foreach_add_([one for one, _ in pairs], [other for _, other in pairs])
    return [other if one is None else one for one, other in zip(left, right, strict=True)]


def total_over_ranks(own: Tree, shares: Sequence[range], results: Sequence[Tensor]) -> list[bool]:
    """Fill `results` with the sums, and say which of them had any term. `shares` are the leaves of each rank."""
    if len(shares) == 1:
        terms = own.total()
        if given := [(result, term) for result, term in zip(results, terms, strict=True) if term is not None]:
            torch._foreach_copy_([result for result, _ in given], [term for _, term in given])
        return [term is not None for term in terms]
    rows = [each.terms for each in own.subtrees]
    has_term = [any(row[index] is not None for row in rows) for index in range(len(results))]
    # The ranks' answers to that travel with the sums, as one more term.
    anywhere = torch.empty(len(results), device=results[0].device)
    mark = torch.ones_like(anywhere) if all(has_term) else anywhere.new_tensor(has_term)
    rows, results, shapes = [[*row, mark] for row in rows], [*results, anywhere], [_shape(each) for each in shares]
    for bucket in _buckets(results):
        _exchange([[row[index] for index in bucket] for row in rows], shapes, [results[index] for index in bucket])
    return has_term if all(has_term) else anywhere.bool().tolist()  # Only then does the host wait for a device.


def _shape(leaves: range) -> list[_Subtree]:
    tree = Tree()
    for leaf in leaves:
        tree.add(leaf, [])
    return tree.subtrees


def _buckets(results: Sequence[Tensor]) -> Iterator[list[int]]:
    for dtype in dict.fromkeys(summed_as(each.dtype) for each in results):
        bucket: list[int] = []
        size = 0
        for index in (index for index, each in enumerate(results) if summed_as(each.dtype) == dtype):
            if size >= _BUCKET_BYTES:
                yield bucket
                bucket, size = [], 0
            bucket.append(index)
            size += results[index].nbytes
        yield bucket


def summed_as(dtype: torch.dtype) -> torch.dtype:
    return torch.promote_types(dtype, torch.float32)


def _exchange(rows: list[Terms], shapes: list[list[_Subtree]], results: list[Tensor]) -> None:
    """Each rank finishes the tree for one slice of the values, and then they share the slices, as in an all-reduce."""
    ranks, sizes = len(shapes), [each.numel() for each in results]
    width, dtype = -(-sum(sizes) // ranks), summed_as(results[0].dtype)
    sent = results[0].new_empty(len(rows), ranks * width, dtype=dtype)
    padding = sent.new_zeros(ranks * width - sum(sizes))
    for row, flat in zip(rows, sent, strict=True):
        # Adding a negative zero changes no bit of any number, so it can stand for a missing gradient.
        parts = [
            sent.new_full((size,), -0.0) if each is None else each.reshape(-1)
            for each, size in zip(row, sizes, strict=True)
        ]
        torch.cat([*parts, padding], out=flat)
    sent = sent.view(len(rows), ranks, width).transpose(0, 1).reshape(len(rows) * ranks, width).contiguous()
    sent = for_transport(sent)
    received = sent.new_empty(sum(map(len, shapes)), width)
    dist.all_to_all_single(received, sent, [len(each) for each in shapes], [len(rows)] * ranks)

    tree, subtrees = Tree(), [each for shape in shapes for each in shape]
    for subtree, values in sorted(zip(subtrees, received, strict=True), key=lambda pair: pair[0].start):
        tree.add(subtree.start, [values], subtree.size)
    whole = sent.new_empty(ranks, width)
    dist.all_gather(list(whole), tree.total()[0])
    sums = whole.view(-1)[: sum(sizes)].to(results[0].device).split(sizes)
    torch._foreach_copy_(results, [each.view(result.shape) for each, result in zip(sums, results, strict=True)])
