"""Assigns a MemRef to each value of a graph, and turns the graph into steps.

A view only changes strides. An operand of a pad or a concatenation is computed directly in its part of the result.
An update reuses the memory of a base that nothing reads afterwards. A copy is made only where a lowering does not
support a layout.
"""

from collections.abc import Iterator, Sequence

from nnjit.artifact.artifact import LoopInfo
from nnjit.compiler.cpu.borders import CHANNEL_AXIS, SharedBorder, find_shared_borders
from nnjit.compiler.cpu.lowering import LoweringContext, OpLowering, Step, create_lowering
from nnjit.compiler.cpu.memref import Buffer, BufferKind, MemRef, allocate_temporary, make_contiguous_ref
from nnjit.compiler.cpu.plan_ir import Fail, If, KeepAlive, Load, Loop, Phi, PlanBuilder, Reserve, Store
from nnjit.ir import Dim, Elementwise, Graph, Sizes, TensorType, Value, argument, placeholder
from nnjit.ir.graph import select_computed
from nnjit.ir.order import topological_sort
from nnjit.ir.symbolic import Symbol, find_symbols, max_dim, min_dim
from nnjit.prims.control_flow import Assert, Branch, VaryingSize, While
from nnjit.prims.lowered import IndexMap
from nnjit.prims.movement import Concatenate, Pad, Scatter, UpdateSlice
from nnjit.prims.multi_result import MultiResultPrimitive, Result
from nnjit.prims.scan import Scan
from nnjit.prims.sizes import DefineSizes, Truncate
from nnjit.prims.views import Reinterpret, View, get_splat_scalar

_ALIASING = View, Reinterpret, Truncate, IndexMap
_WITHOUT_LOWERING = (*_ALIASING, Pad, Concatenate, UpdateSlice, Sizes, Result, Scan, While, Branch, Assert, DefineSizes)


class Bufferizer:
    """Appends the steps of one graph, which may be the body of a loop or a branch, to a plan."""

    def __init__(
        self,
        graph: Graph,
        context: LoweringContext,
        plan: PlanBuilder,
        inputs: Sequence[MemRef],
        destinations: Sequence[MemRef | None],
        donated_inputs: Sequence[Value] = (),
        origins: tuple[int, ...] | None = None,
    ) -> None:
        """Each output is computed in its destination where possible. An update may overwrite `donated_inputs`.

        `origins` are those of the loop or branch whose body this graph is.
        """
        self.graph = graph
        self.in_place_outputs: dict[Buffer, Buffer] = {}
        """The caller's outputs that may be the same array as an input, with that input."""
        self._context, self._plan, self._outer_origins = context, plan, origins or ()
        self._is_body = origins is not None
        self._refs: dict[Value, MemRef] = dict(zip(graph.inputs, inputs, strict=True))
        self._copies: dict[Value, MemRef] = {}
        self._lowerings: dict[Value, OpLowering] = {}
        self._multi_results: dict[Value, list[MemRef]] = {}
        self._donated = set(donated_inputs)
        roots = select_computed([*graph.effects, *graph.outputs])
        self._order = topological_sort(roots, lambda value: select_computed(self._list_operands(value)))
        self._positions = {value: position for position, value in enumerate(self._order)}
        self._last_effect = max((self._positions[effect] for effect in graph.effects), default=-1)
        self._last_reads = self._find_last_reads()
        self._definitions = {
            symbol: n for n, value in enumerate(self._order) for symbol in _list_defined_symbols(value)
        }
        self._preferred: dict[Value, MemRef] = {}
        for value, destination in zip(graph.outputs, destinations, strict=True):
            self._prefer(value, destination)
        if not self._definitions:  # otherwise `_prefer` may accept only some of a border's destinations
            for border in find_shared_borders(self._order):
                self._share_border(border)
        for value in reversed(self._order):
            self._propagate_destination(value)
        for value in self._order:
            self._add_value(value)

    def get_ref(self, value: Value) -> MemRef:
        return self._context.constants.add_value(value) if value.is_constant else self._refs[value]

    def get_contiguous_ref(self, value: Value) -> MemRef:
        return ref if (ref := self.get_ref(value)).is_contiguous else self._get_copy(value)

    def get_temporary_ref(self, value: Value) -> MemRef:
        """Return `value` in contiguous memory that the plan owns."""
        ref = self.get_ref(value)
        return ref if ref.is_contiguous and ref.buffer.is_temporary else self._get_copy(value)

    def move(
        self, value: Value, destination: MemRef, origins: tuple[int, ...] = (), is_overwrite: bool = False
    ) -> None:
        """Copy `value`, unless it already is in `destination`."""
        if value.size == 0:
            return
        if (scalar := get_splat_scalar(value)) is not None:
            self._copy(self.get_ref(scalar), destination, origins or value.origins, "copy", is_overwrite)
        elif not _is_same_memory(source := self.get_ref(value), destination):
            self._copy(source, destination, origins or value.origins, "copy", is_overwrite)

    def overwrite_all(self, values: Sequence[Value], destinations: Sequence[MemRef]) -> None:
        """Copy as if all at once: a value may be in the memory of any destination."""
        self._copy_out_of(values, destinations)
        for value, destination in zip(values, destinations, strict=True):
            self.move(value, destination, is_overwrite=True)

    # Analysis.

    def _list_operands(self, value: Value) -> Sequence[Value]:
        if isinstance(value.primitive, UpdateSlice) and isinstance(value.operands[2].primitive, Sizes):
            return value.operands[:2]
        if isinstance(value.primitive, (*_WITHOUT_LOWERING, Scatter)):
            return value.operands
        if value not in self._lowerings:
            self._lowerings[value] = create_lowering(value, self._context)
        return self._lowerings[value].operands

    def _find_last_reads(self) -> dict[Value, int]:
        """Return the last position at which each value is read, directly or through a view."""
        last_reads = dict.fromkeys(self.graph.outputs, len(self._order))
        for position, value in reversed(list(enumerate(self._order))):
            if isinstance(value.primitive, _ALIASING):
                position = last_reads.get(value, position)
            for operand in self._list_operands(value):
                last_reads[operand] = max(position, last_reads.get(operand, -1))
        return last_reads

    def _prefer(self, value: Value, destination: MemRef | None) -> None:
        """A destination can be used only once the symbols of its layout are defined."""
        if destination is None or value not in self._positions:
            return
        if self._definitions:
            symbols = find_symbols((destination.buffer.nbytes, destination.strides, destination.offset))
            if any(self._definitions.get(symbol, -1) >= self._positions[value] for symbol in symbols):
                return
        self._preferred.setdefault(value, destination)

    def _share_border(self, border: SharedBorder) -> None:
        pad, source, container, pad_channel, source_channel = border
        if any(value in self._preferred for value in (pad, source, container)):
            return
        shape = *pad.shape[:CHANNEL_AXIS], container.shape[CHANNEL_AXIS]
        padded = allocate_temporary(TensorType(pad.dtype, shape))
        ((_, interior),) = _list_parts(pad, padded)
        parts = (pad, padded, pad_channel), (source, interior, source_channel), (container, interior, 0)
        for value, pixels, first_channel in parts:
            self._prefer(value, pixels.slice(CHANNEL_AXIS, first_channel, value.shape[CHANNEL_AXIS]))

    def _propagate_destination(self, value: Value) -> None:
        primitive, destination = value.primitive, self._preferred.get(value)
        if isinstance(primitive, Pad | Concatenate):
            destination = self._preferred[value] = destination or allocate_temporary(value.type)
            for operand, part in _list_parts(value, destination):
                self._prefer(operand, part)
        elif isinstance(primitive, View) and destination:
            self._prefer(value.operands[0], _invert_view(destination, primitive, value.operands[0]))
        elif isinstance(primitive, Reinterpret) and destination and destination.is_contiguous:
            (operand,) = value.operands
            self._prefer(operand, make_contiguous_ref(destination.buffer, operand.type, destination.offset))

    # Tensor primitives.

    def _add_value(self, value: Value) -> None:
        if lowering := self._lowerings.get(value):
            return self._add_step(value, lowering)
        match value.primitive:
            case Scan() as scan:
                self._add_scan(value, scan)
            case While() as loop:
                self._add_while(value, loop)
            case Branch() as branch:
                self._add_branch(value, branch)
            case Assert(message):
                with self._plan.if_non_negative(-self._load_flag(self.get_ref(value.operands[0]))):
                    invalid_value = self.get_ref(value.operands[1])
                    self._plan.append(Fail(message, self._plan.load(invalid_value), invalid_value.dtype))
            case DefineSizes(symbols):
                sizes = self._flatten(value.operands[0])
                for index, symbol in enumerate(symbols):
                    self._plan.append(Load(symbol, sizes.select(0, index)))
            case _:
                self._refs[value] = self._locate(value)

    def _locate(self, value: Value) -> MemRef:
        match value.primitive:
            case View() as view:
                return self._add_view(value, view)
            case Reinterpret():
                source = self.get_contiguous_ref(value.operands[0])
                return make_contiguous_ref(source.buffer, value.type, source.offset)
            case Truncate(row_count):
                return self.get_ref(value.operands[0]).slice(0, 0, row_count)
            case IndexMap(axis):
                x, indices = value.operands
                source = self.get_ref(x)
                is_usable = source.has_contiguous_rows and not source.get_index_map(axis)
                return (source if is_usable else self._get_copy(x)).gather(axis, self.get_contiguous_ref(indices))
            case Result(index):
                return self._multi_results[value.operands[0]][index]
            case UpdateSlice():
                return self._add_update(value)
            case Scatter():
                return self._add_scatter(value)
            case Sizes(dims):
                result = allocate_temporary(value.type)
                for index, dim in enumerate(dims):
                    self._plan.append(Store(result._replace(shape=(), strides=(), offset=8 * index), dim))
                return result
        result = self._preferred[value]
        for operand, part in _list_parts(value, result):
            self.move(operand, part, value.origins)
        if isinstance(value.primitive, Pad):
            for border in _list_borders(result, value.primitive.widths):
                self._copy(self.get_ref(value.operands[1]), border, value.origins, "fill")
        return result

    def _add_step(self, value: Value, lowering: OpLowering) -> None:
        destination, further_results = self._preferred.get(value), list[MemRef]()
        if isinstance(value.primitive, MultiResultPrimitive):
            destination, *further_results = self._allocate_results(value)
        is_supported = destination is not None and lowering.supports_output_layout(destination)
        result = destination if destination and is_supported else allocate_temporary(value.type)
        operands = list(map(self.get_ref, lowering.operands))
        if isinstance(value.primitive, Elementwise) and any(x.index_maps for x in operands):
            # A mapped operand is read one pixel at a time, and then so are the others.
            pairs = zip(lowering.operands, operands, strict=True)
            operands = [ref if ref.has_contiguous_rows else self._get_copy(x) for x, ref in pairs]
            result = result if result.has_contiguous_rows else allocate_temporary(value.type)
        for index, operand in enumerate(lowering.operands):
            if not lowering.supports_input_layout(index, operands[index]) or (
                operands[index].index_maps and value.rank != 4
            ):
                operands[index] = self._get_copy(operand)
        self._plan.append(
            Step(lowering, result, operands, value.origins or self._outer_origins, lowering.name, further_results)
        )
        self._refs[value] = result

    def _add_view(self, value: Value, view: View) -> MemRef:
        """If strides cannot express the view, its operand is copied: to the view's destination, if there is one."""
        (operand,) = value.operands
        if ref := self.get_ref(operand).apply_view(view):
            return ref
        if (destination := self._preferred.get(value)) and (inner := _invert_view(destination, view, operand)):
            self.move(operand, inner, value.origins)
            return destination
        ref = self._get_copy(operand).apply_view(view)
        assert ref is not None
        return ref

    def _add_update(self, value: Value) -> MemRef:
        base, update, starts = value.operands
        part = result = self._take_base(value, [self.get_ref(update)], self._preferred.get(value))
        for axis, (size, length) in enumerate(zip(update.shape, base.shape, strict=True)):
            start = 0 if size == length else min_dim(max_dim(self._read_index(starts, axis), 0), length - size)
            part = part.slice(axis, self._plan.assign(start, 0), size)
        self.move(update, part, value.origins, is_overwrite=True)
        return result

    def _add_scatter(self, value: Value) -> MemRef:
        lowering, destination = create_lowering(value, self._context), self._preferred.get(value)
        operands = list(map(self.get_contiguous_ref, lowering.operands))
        result = self._take_base(value, operands, destination if destination and destination.is_contiguous else None)
        self._plan.append(Step(lowering, result, operands, value.origins or self._outer_origins, "scatter", (), True))
        return result

    def _take_base(self, value: Value, operands: Sequence[MemRef], destination: MemRef | None) -> MemRef:
        """Return memory that holds the base of an update, and that the update may overwrite.

        It is the base's own if nothing reads that afterwards, and none of the update's other `operands` is in it.
        """
        root = base = value.operands[0]
        position = self._positions[value]
        while isinstance(view := root.primitive, View) and view.is_contiguous and root.size == root.operands[0].size:
            root = root.operands[0]
        is_dead = not (root.is_constant or self._last_reads[root] > position or isinstance(root.primitive, _ALIASING))
        source = self.get_ref(base) if is_dead else None
        if source and all(x.buffer is not source.buffer for x in operands):
            # A failed run must leave the caller's memory as it was, so that is overwritten only after the last effect.
            may_overwrite_input = self._is_body or position > self._last_effect
            if (may_overwrite_input and root in self._donated) or self._owns_buffer(root):
                return source
            is_input = root in self.graph.inputs
            if destination and may_overwrite_input and is_input and _are_whole_arrays(source, destination):
                self.in_place_outputs[destination.buffer] = source.buffer
                assert source.buffer.address is not None and destination.buffer.address is not None
                distance = source.buffer.address - destination.buffer.address
                with self._plan.if_non_negative(max_dim(distance, -distance) - 1):
                    self.move(base, destination, value.origins)
                return destination
        result = destination or allocate_temporary(value.type)
        self.move(base, result, value.origins)
        return result

    def _owns_buffer(self, value: Value) -> bool:
        """Return whether `value` has a temporary buffer that no other value is stored in."""
        # An update may have reused a donated input, or a destination.
        is_computed = isinstance(value.primitive, UpdateSlice | Scatter) or value in self._lowerings
        return is_computed and value not in self._preferred

    def _read_index(self, vector: Value, index: int) -> Dim:
        if isinstance(vector.primitive, Sizes):
            return vector.primitive.dims[index]
        return (
            int(vector.read()[index]) if vector.is_constant else self._plan.load(self._flatten(vector).select(0, index))
        )

    def _load_flag(self, flag: MemRef) -> Dim:
        """Return a positive number for true. A C caller may pass any non-zero byte."""
        return (byte := self._plan.load(flag)) * byte

    def _flatten(self, value: Value) -> MemRef:
        flat = self.get_ref(value).reshape((value.size,)) or self._get_copy(value).reshape((value.size,))
        assert flat is not None
        return flat

    # Control flow.

    def _allocate_results(self, value: Value) -> list[MemRef]:
        assert isinstance(value.primitive, MultiResultPrimitive)
        types = value.primitive.result_types(*(x.type for x in value.operands))
        self._multi_results[value] = list(map(allocate_temporary, types))
        return self._multi_results[value]

    def _get_strided_ref(self, value: Value) -> MemRef:
        return self._get_copy(value) if (ref := self.get_ref(value)).index_maps else ref

    def _add_body(
        self,
        owner: Value,
        body: Graph,
        inputs: Sequence[MemRef],
        destinations: Sequence[MemRef | None],
        carried_count: int = 0,
    ) -> Bufferizer:
        """A carried value that the body never reads can be computed directly in its buffer."""
        is_read = [x in body.use_counts for x in body.inputs[:carried_count]]
        usable = [None if index < carried_count and is_read[index] else x for index, x in enumerate(destinations)]
        origins = owner.origins or self._outer_origins
        return Bufferizer(body, self._context, self._plan, inputs, usable, body.inputs[:carried_count], origins)

    def _add_scan(self, value: Value, scan: Scan) -> None:
        results = self._allocate_results(value)
        carried, stacks = results[: scan.carried_count], results[scan.carried_count :]
        for operand, ref in zip(value.operands, carried, strict=False):
            self.move(operand, ref, value.origins)
        others = list(map(self._get_strided_ref, value.operands[scan.carried_count :]))
        self._plan.append(KeepAlive(results))
        with self._plan.loop(scan.trip_count) as iteration:
            index = scan.trip_count - 1 - iteration if scan.reverse else iteration
            elements = [sequence.select(0, index) for sequence in others[: scan.sequence_count]]
            result_elements = [stack.select(0, index) for stack in stacks]
            inputs = [*carried, *elements, *others[scan.sequence_count :]]
            body = self._add_body(value, scan.body, inputs, [*carried, *result_elements], len(carried))
            for output, destination in zip(scan.body.outputs[len(carried) :], result_elements, strict=True):
                body.move(output, destination)
            body.overwrite_all(scan.body.outputs[: len(carried)], carried)

    def _add_while(self, value: Value, loop: While) -> None:
        results, outputs = self._allocate_results(value), loop.body.outputs
        initial = value.operands[: len(outputs)]
        merge = _Merge(self._plan, results, loop.varying_sizes)
        merge.add_incoming(self, initial, is_first=True)
        captured = list(map(self._get_strided_ref, value.operands[len(outputs) :]))
        is_running = Phi(self._plan.create_symbol(), self._load_flag(results[0]))
        self._plan.append(KeepAlive(results))
        node = Loop(
            [is_running, *merge.phis], is_running.symbol.dim - 1, info=LoopInfo(loop.name, loop.has_loop_timeout)
        )
        self._plan.append(node)
        with self._plan.enter(node.body):
            body = self._add_body(value, loop.body, [*results, *captured], merge.fixed_refs, len(outputs))
            merge.add_incoming(body, outputs, is_first=False)
            is_running.second = self._load_flag(results[0])

    def _add_branch(self, value: Value, branch: Branch) -> None:
        merge = _Merge(self._plan, self._allocate_results(value), branch.varying_sizes)
        condition, *captured = map(self._get_strided_ref, value.operands)
        self._plan.append(node := If(self._load_flag(condition) - 1, results=merge.phis))
        split = len(branch.if_true.inputs)
        for graph, inputs, nodes in (
            (branch.if_true, captured[:split], node.if_true),
            (branch.if_false, captured[split:], node.if_false),
        ):
            with self._plan.enter(nodes):
                body = self._add_body(value, graph, inputs, merge.fixed_refs)
                merge.add_incoming(body, graph.outputs, is_first=nodes is node.if_true)

    # Copies.

    def _get_copy(self, value: Value) -> MemRef:
        if value not in self._copies:
            self._copies[value] = allocate_temporary(value.type)
            self._copy(self.get_ref(value), self._copies[value], value.origins, "copy")
        return self._copies[value]

    def _copy_out_of(
        self, values: Sequence[Value], destinations: Sequence[MemRef], is_reallocated: Sequence[bool] = ()
    ) -> None:
        """Move to temporaries those `values` that writing `destinations` could destroy."""
        buffers = {destination.buffer for destination in destinations}
        for index, (value, destination) in enumerate(zip(values, destinations, strict=True)):
            if value.is_constant or (source := self.get_ref(value)).buffer not in buffers:
                continue
            if not _is_same_memory(source, destination) or (is_reallocated and is_reallocated[index]):
                self._refs[value] = self._get_copy(value)

    def _copy(
        self, source: MemRef, destination: MemRef, origins: tuple[int, ...], name: str, is_overwrite: bool = False
    ) -> None:
        if destination.size == 0:
            return
        if source.index_maps and not destination.has_contiguous_rows:
            source, mapped = allocate_temporary(TensorType(source.dtype, source.shape)), source
            self._copy(mapped, source, origins, name)
        operand = placeholder(TensorType(source.dtype, source.shape))
        copy = Value(Elementwise(argument(0, source.dtype)), (operand,), TensorType(source.dtype, destination.shape))
        lowering = create_lowering(copy, self._context)
        self._plan.append(Step(lowering, destination, [source], origins or self._outer_origins, name, (), is_overwrite))


class _Merge:
    """The results of a loop or a branch, which two paths write. One whose shape varies has a growable block."""

    def __init__(self, plan: PlanBuilder, results: list[MemRef], varying_sizes: Sequence[VaryingSize]) -> None:
        self._plan, self._results = plan, results
        self._size_phis = {size: Phi(size.symbol, 0) for size in varying_sizes}
        self._address_phis = {size.result_index: Phi(plan.create_symbol(), 0) for size in varying_sizes}
        for index, phi in self._address_phis.items():
            results[index].buffer.kind, results[index].buffer.address = BufferKind.EXTERNAL, phi.symbol.dim
        self.phis = [*self._size_phis.values(), *self._address_phis.values()]
        self.fixed_refs = [None if index in self._address_phis else ref for index, ref in enumerate(results)]

    def add_incoming(self, source: Bufferizer, values: Sequence[Value], is_first: bool) -> None:
        field = "first" if is_first else "second"
        source._copy_out_of(values, self._results, [ref is None for ref in self.fixed_refs])
        for index, (value, destination) in enumerate(zip(values, self._results, strict=True)):
            if phi := self._address_phis.get(index):
                self._plan.append(Reserve(address := self._plan.create_symbol(), phi, value.type.nbytes))
                destination = make_contiguous_ref(
                    Buffer(value.type.nbytes, BufferKind.EXTERNAL, address.dim), value.type
                )
                setattr(phi, field, address.dim)
            source.move(value, destination, is_overwrite=True)
        for size, phi in self._size_phis.items():
            setattr(phi, field, values[size.result_index].shape[size.axis])


def _list_defined_symbols(value: Value) -> Sequence[Symbol]:
    match value.primitive:
        case DefineSizes(symbols):
            return symbols
        case While(varying_sizes=sizes) | Branch(varying_sizes=sizes):
            return [size.symbol for size in sizes]
    return ()


def _is_same_memory(a: MemRef, b: MemRef) -> bool:
    if a.buffer is not b.buffer or a.offset != b.offset or a.index_maps or a.shape != b.shape:
        return False
    return all(size == 1 or first == second for size, first, second in zip(a.shape, a.strides, b.strides, strict=True))


def _are_whole_arrays(*refs: MemRef) -> bool:
    return all(
        x.buffer.kind is BufferKind.EXTERNAL and x.is_contiguous and x.buffer.nbytes == x.size * x.dtype.itemsize
        for x in refs
    )


def _invert_view(destination: MemRef, view: View, operand: Value) -> MemRef | None:
    """Return the layout of `operand` that puts its view at `destination`, if the view only reshapes and transposes."""
    if (order := view.find_memory_order(operand.size)) is None:
        return None
    inner = destination.transpose(tuple(order)).reshape(operand.shape)
    return inner if inner and (view.is_contiguous or inner.has_contiguous_rows) else None


def _list_parts(value: Value, result: MemRef) -> Iterator[tuple[Value, MemRef]]:
    """Yield the operands of a pad or a concatenation, each with its part of the result."""
    if isinstance(value.primitive, Pad):
        x = value.operands[0]
        offset = sum(
            before * stride for (before, _), stride in zip(value.primitive.widths, result.strides, strict=True)
        )
        yield x, result._replace(shape=x.shape, offset=result.offset + offset)
    elif isinstance(value.primitive, Concatenate):
        axis, start = value.primitive.axis, 0
        for operand in value.operands:
            yield operand, result.slice(axis, start, operand.shape[axis])
            start += operand.shape[axis]


def _list_borders(result: MemRef, widths: Sequence[tuple[Dim, Dim]]) -> Iterator[MemRef]:
    for axis, (before, after) in enumerate(widths):
        size, strides = result.shape[axis], result.strides
        if before == after == 1 and axis > 1:  # both in one step; tiling needs the rows of axes 0 and 1 in order
            yield result.slice(axis, 0, 2)._replace(
                strides=(*strides[:axis], (size - 1) * strides[axis], *strides[axis + 1 :])
            )
        else:
            yield from (result.slice(axis, start, count) for start, count in ((0, before), (size - after, after)))
        result = result.slice(axis, before, size - before - after)
