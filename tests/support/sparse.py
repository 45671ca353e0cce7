"""Sparse constants."""

import numpy as np
from ai_edge_litert import schema_py_generated as fb

from support.writer import Constant, make_table


def make_sparse_constant(dense, block=None, index_type="Uint8", **details):
    """Return `dense` with its last axis compressed, in blocks of shape `block` if that is set."""
    rank = dense.ndim
    block = block or (1,) * rank
    blocked_axes = [axis for axis, size in enumerate(block) if size > 1]
    split = dense.reshape([n for size, part in zip(dense.shape, block, strict=True) for n in (size // part, part)])
    blocks = split.transpose([*range(0, 2 * rank, 2), *range(1, 2 * rank, 2)])
    rows = blocks.reshape(-1, blocks.shape[rank - 1], int(np.prod(block)))
    is_nonzero = rows.any(axis=-1)
    kind, vector = getattr(fb.SparseIndexVector, f"{index_type}Vector"), getattr(fb, f"{index_type}VectorT")
    compressed = make_table(
        fb.DimensionMetadataT,
        format=fb.DimensionType.SPARSE_CSR,
        array_segments_type=kind,
        array_segments=make_table(vector, values=[0, *np.cumsum(is_nonzero.sum(axis=1)).tolist()]),
        array_indices_type=kind,
        array_indices=make_table(vector, values=np.nonzero(is_nonzero)[1].tolist()),
    )
    outer = [make_table(fb.DimensionMetadataT, dense_size=size) for size in blocks.shape[: rank - 1]]
    inner = [make_table(fb.DimensionMetadataT, dense_size=block[axis]) for axis in blocked_axes]
    sparsity = make_table(
        fb.SparsityParametersT,
        traversal_order=list(range(rank + len(blocked_axes))),
        block_map=blocked_axes or None,
        dim_metadata=[*outer, compressed, *inner],
    )
    return Constant(rows[is_nonzero], shape=dense.shape, sparsity=sparsity, **details)
