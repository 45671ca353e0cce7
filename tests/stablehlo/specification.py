"""StableHLO's specification in NumPy, one element at a time. It shares no code with nnjit."""

import functools

import numpy as np


def pad(x, fill, low, high, interior):
    shape = [a + n + max(n - 1, 0) * gap + b for n, a, b, gap in zip(x.shape, low, high, interior, strict=True)]
    result = np.full(shape, fill, x.dtype)
    for index in np.ndindex(x.shape):
        destination = tuple(a + i * (gap + 1) for i, a, gap in zip(index, low, interior, strict=True))
        if is_in_bounds(destination, shape):
            result[destination] = x[index]
    return result


def is_in_bounds(index, shape):
    return all(0 <= i < n for i, n in zip(index, shape, strict=True))


def read_start_index(indices, batch_index, index_vector_dim, index_map, rank):
    position = list(batch_index)
    if index_vector_dim < indices.ndim:
        position.insert(index_vector_dim, slice(None))
    start = dict(zip(index_map, np.ravel(indices[tuple(position)]).tolist(), strict=True))
    return [start.get(axis, 0) for axis in range(rank)]


def split_index(index, window_dims, dropped_dims):
    """Return the batch index, and the window index with a 0 for each dropped axis."""
    window = [index[axis] for axis in window_dims]
    for axis in dropped_dims:
        window.insert(axis, 0)
    return [i for axis, i in enumerate(index) if axis not in window_dims], window


def gather(x, indices, *, offset_dims, collapsed_slice_dims, start_index_map, index_vector_dim, slice_sizes):
    shape = [n for axis, n in enumerate(indices.shape) if axis != index_vector_dim]
    offset_sizes = [n for axis, n in enumerate(slice_sizes) if axis not in collapsed_slice_dims]
    for axis, size in zip(offset_dims, offset_sizes, strict=True):
        shape.insert(axis, size)
    result = np.empty(shape, x.dtype)
    for index in np.ndindex(*shape):
        batch, offset = split_index(index, offset_dims, collapsed_slice_dims)
        start = read_start_index(indices, batch, index_vector_dim, start_index_map, x.ndim)
        terms = zip(start, offset, x.shape, slice_sizes, strict=True)
        result[index] = x[tuple(min(max(first, 0), n - size) + i for first, i, n, size in terms)]
    return result


def scatter(
    inputs,
    indices,
    updates,
    body,
    *,
    update_window_dims,
    inserted_window_dims,
    scatter_dims_to_operand_dims,
    index_vector_dim,
):
    results = [x.copy() for x in inputs]
    for index in np.ndindex(updates[0].shape):
        batch, window = split_index(index, update_window_dims, inserted_window_dims)
        start = read_start_index(indices, batch, index_vector_dim, scatter_dims_to_operand_dims, inputs[0].ndim)
        destination = tuple(first + i for first, i in zip(start, window, strict=True))
        if is_in_bounds(destination, inputs[0].shape):
            values = body(*(x[destination] for x in results), *(x[index] for x in updates))
            for result, value in zip(results, values, strict=True):
                result[destination] = value
    return results


def reduce(inputs, init_values, body, dimensions):
    shape = [n for axis, n in enumerate(inputs[0].shape) if axis not in dimensions]
    results = [np.full(shape, x) for x in init_values]
    for index in np.ndindex(inputs[0].shape):
        kept = tuple(i for axis, i in enumerate(index) if axis not in dimensions)
        values = body(*(x[kept] for x in results), *(x[index] for x in inputs))
        for result, value in zip(results, values, strict=True):
            result[kept] = value
    return results


def count_windows(shape, sizes, strides, dilations):
    extents = [(size - 1) * dilation + 1 for size, dilation in zip(sizes, dilations, strict=True)]
    return [max((n - extent) // stride + 1, 0) for n, extent, stride in zip(shape, extents, strides, strict=True)]


def slice_window(index, sizes, strides, dilations):
    terms = zip(index, sizes, strides, dilations, strict=True)
    return tuple(slice(i * stride, i * stride + (size - 1) * gap + 1, gap) for i, size, stride, gap in terms)


def reduce_window(
    inputs, init_values, body, *, window_dimensions, window_strides, base_dilations, window_dilations, padding
):
    interior = [dilation - 1 for dilation in base_dilations]
    padded = [pad(x, fill, padding[::2], padding[1::2], interior) for x, fill in zip(inputs, init_values, strict=True)]
    window = window_dimensions, window_strides, window_dilations
    results = [np.empty(count_windows(padded[0].shape, *window), x.dtype) for x in inputs]
    for index in np.ndindex(results[0].shape):
        values = reduce([x[slice_window(index, *window)] for x in padded], init_values, body, range(len(index)))
        for result, value in zip(results, values, strict=True):
            result[index] = value
    return results


def sort(inputs, comparator, dimension):
    def compare(left, right):
        def precedes(a, b):
            return bool(comparator(*(value for pair in zip(a, b, strict=True) for value in pair)))

        return precedes(right, left) - precedes(left, right)

    results = [x.copy() for x in inputs]
    views = [np.moveaxis(x, dimension, -1) for x in results]
    for index in np.ndindex(views[0].shape[:-1]):
        rows = sorted(zip(*(x[index] for x in views), strict=True), key=functools.cmp_to_key(compare))
        for position, view in enumerate(views):
            view[index] = [row[position] for row in rows]
    return results


def convolution(lhs, rhs, dtype, **options):
    """`options` are the fields of StablehloConvolutionOptions."""

    def list_axes(first, tensor, last):
        spatial = options[f"{tensor}_spatial_dimensions"]
        return [options[f"{tensor}_{first}_dimension"], *spatial, options[f"{tensor}_{last}_dimension"]]

    x = lhs.transpose(list_axes("batch", "input", "feature")).astype(dtype)
    kernel = rhs.transpose(list_axes("input_feature", "kernel", "output_feature")).astype(dtype)
    padding, interior = [0, 0, *options["padding"], 0, 0], [0, *(n - 1 for n in options["lhs_dilation"]), 0]
    x = pad(x, 0, padding[::2], padding[1::2], interior)
    window = kernel.shape[1:-1], options["window_strides"], options["rhs_dilation"]
    group_count = max(options["feature_group_count"], options["batch_group_count"])
    parts = []
    for group, weights in zip(
        np.split(x, group_count, 0 if options["batch_group_count"] > 1 else -1),
        np.split(kernel, group_count, -1),
        strict=True,
    ):
        sizes = count_windows(x.shape[1:-1], *window)
        part = np.empty((len(group), *sizes, weights.shape[-1]), dtype)
        for index in np.ndindex(*sizes):
            patch = np.flip(
                group[:, *slice_window(index, *window)], tuple(1 + np.flatnonzero(options["window_reversal"]))
            )
            part[:, *index] = np.tensordot(np.moveaxis(patch, -1, 1), weights, x.ndim - 1)
        parts.append(part)
    return np.concatenate(parts, -1).transpose(np.argsort(list_axes("batch", "output", "feature")))
