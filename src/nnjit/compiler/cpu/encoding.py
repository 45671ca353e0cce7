"""Encodes a structured plan as the words that `artifact.plan` defines.

Each symbolic expression is computed once, directly after the definition of its last symbol. That hoists it out of every
loop in which it is invariant, and into the prologue if it depends only on the inputs' shapes.
"""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field

import numpy as np

from nnjit.artifact import plan as plan_format
from nnjit.artifact.artifact import Assertion, LoopInfo
from nnjit.artifact.plan import OPCODE_BITS, Opcode, PlanHeader, TensorRecord, decode_operand, encode_operand
from nnjit.compiler.cpu import plan_ir
from nnjit.compiler.cpu.memory_planning import Arena
from nnjit.compiler.cpu.memref import MemRef
from nnjit.compiler.cpu.plan_ir import Kernel, Node, Phi
from nnjit.ir import Array, Dim
from nnjit.ir.symbolic import Symbol, SymbolicDim, SymbolKind, SymbolScope
from nnjit.ir.symbolic.atoms import DerivedAtom
from nnjit.ir.symbolic.dim import Monomial, Terms

_OPCODES = {"floordiv": Opcode.FLOOR_DIVIDE, "min": Opcode.MIN, "max": Opcode.MAX}
_ONE, _MINUS_ONE = encode_operand(0, 1), encode_operand(0, -1)
_LARGE_FACTOR = 2**32


@dataclass(eq=False)
class _Block:
    """Consecutive words, to which instructions can still be appended. A later block has a greater `order`."""

    order: int
    captures: set[int] | None  # of the enclosing parallel region
    words: list[int] = field(default_factory=list)
    position: int = 0


@dataclass(frozen=True, slots=True)
class _Register:
    index: int
    block: _Block  # expressions of this register go in it, or in a later one


class PlanEncoder:
    def __init__(self, scope: SymbolScope, segment_symbols: Sequence[Symbol], arenas: Sequence[Arena]) -> None:
        self.assertions: list[Assertion] = []
        self.loops: list[LoopInfo] = []
        self._scope, self._segment_count = scope, len(segment_symbols)
        self._arenas: dict[Symbol | None, list[Arena]] = {}
        for arena in arenas:
            self._arenas.setdefault(arena.defining_symbol, []).append(arena)
        self._blocks: list[_Block] = []
        self._captures: set[int] | None = None
        self._prologue = self._start_block()
        self._registers: list[_Register] = [_Register(0, self._prologue)]
        self._atom_registers: dict[int, _Register] = {}
        self._expression_registers: dict[Terms | Monomial, _Register] = {}
        self._named_registers: dict[object, int] = {}  # of blocks of memory and of counters
        self._memory_registers: list[int] = []
        self._guard_blocks: dict[_Block, _Block] = {}
        self._jumps: list[tuple[_Block, _Block]] = []  # each first block is one jump to the second
        self._regions: list[tuple[_Block, _Block]] = []
        self._kernel_words: list[tuple[_Block, int, Kernel]] = []
        self._input_shapes: list[list[int]] = []
        self._body = self._prologue
        self._tensors: list[tuple[MemRef, bool]] = []
        self._while_depth = 0
        for symbol in segment_symbols:
            self._define(symbol, self._prologue)

    def encode(
        self,
        nodes: Sequence[Node],
        inputs: Sequence[MemRef],
        outputs: Sequence[tuple[MemRef, bool]],
        addresses: Sequence[Symbol],
    ) -> None:
        """Each output comes with whether the plan owns it. `addresses` are those that the caller sets."""
        for atom in self._scope.atoms:
            if isinstance(atom, Symbol) and atom.kind is SymbolKind.INPUT:
                self._define(atom, self._prologue)
        self._input_shapes = self._encode_input_shapes(inputs)
        self._finish_definitions(self._prologue, [None])
        self._emit(Opcode.RETURN)
        self._body = self._start_block()
        for symbol in addresses:
            self._define(symbol, self._body)
        self._start_block()
        self._encode_nodes(nodes)
        self._emit(Opcode.RETURN)
        self._tensors = [*((ref, False) for ref in inputs), *outputs]
        for guard in dict.fromkeys(self._scope.guards):
            symbols = self._scope.find_symbols(guard)
            if all(symbol.index in self._atom_registers for symbol in symbols):  # else it is from a discarded trace
                block = max((self._atom_registers[symbol.index].block for symbol in symbols), key=lambda x: x.order)
                self._append(self._guard_blocks[block], Opcode.CHECK, 0, [self.encode_dim(guard)])

    def finish(self, kernel_offsets: Mapping[Kernel, int], thread_count: int) -> Array:
        input_count = len(self._input_shapes)
        shapes = [
            *self._input_shapes,
            *(list(map(self.encode_dim, ref.shape)) for ref, _ in self._tensors[input_count:]),
        ]
        position = (len(bytes(PlanHeader())) + len(bytes(TensorRecord())) * len(shapes)) // plan_format.WORD_BYTES
        records = []
        for (ref, is_owned_by_plan), shape in zip(self._tensors, shapes, strict=True):
            records.append(
                TensorRecord(self._encode_address(ref), ref.dtype.itemsize, len(shape), position, is_owned_by_plan)
            )
            position += len(shape)
        blocks_position, position = position, position + len(self._memory_registers)
        for header, _ in self._regions:
            header.words[3:] = [len(captures := sorted(self._blocks[header.order + 1].captures or ())), *captures]
        for block in self._blocks:
            block.position, position = position, position + len(block.words)
        for source, destination in self._jumps:
            source.words[0] |= (destination.position - source.position) << OPCODE_BITS
        for header, end in self._regions:
            header.words[2] = end.position - header.position
        for block, index, kernel in self._kernel_words:
            block.words[index] = kernel_offsets[kernel]
        assert len(self._registers) < 2**plan_format.REGISTER_BITS
        plan_header = PlanHeader(
            register_count=len(self._registers) + -len(self._registers) % 16,  # so that threads share no cache line
            segment_count=self._segment_count,
            thread_count=thread_count if self._regions else 1,
            input_count=input_count,
            output_count=len(shapes) - input_count,
            prologue=self._prologue.position,
            body=self._body.position,
            blocks=blocks_position,
            block_count=len(self._memory_registers),
        )
        words = [word for part in (*shapes, self._memory_registers, *(x.words for x in self._blocks)) for word in part]
        return np.concatenate(
            [np.frombuffer(b"".join(map(bytes, [plan_header, *records])), np.int64), np.array(words, np.int64)]
        )

    def get_counter_operand(self, counter: object) -> int:
        return encode_operand(self._named_registers.get(counter, 0), 0)

    # Expressions.

    def encode_dim(self, dim: Dim) -> int:
        register = self._evaluate_terms(dim.terms) if isinstance(dim, SymbolicDim) else self._registers[0]
        constant = dim.constant if isinstance(dim, SymbolicDim) else dim
        if abs(constant) <= plan_format.MAX_CONSTANT:
            return encode_operand(register.index, constant)
        high, low = divmod(max(-(2**62), min(constant, 2**62)), _LARGE_FACTOR)
        operands = encode_operand(0, high), encode_operand(0, _LARGE_FACTOR), encode_operand(register.index, low)
        return self._compute(Opcode.MULTIPLY_ADD, *operands).index

    def _encode_address(self, ref: MemRef) -> int:
        assert ref.buffer.address is not None
        return self.encode_dim(ref.buffer.address + ref.offset)

    def _evaluate_terms(self, terms: Terms) -> _Register:
        """Add the terms in the order of their definition, so that every partial sum is hoisted as far as it can be."""
        if (total := self._expression_registers.get(terms)) is not None:
            return total
        last = max(terms, key=lambda term: self._evaluate_monomial(term[0]).block.order)
        others, factor = tuple([term for term in terms if term is not last]), self._evaluate_monomial(last[0])
        if others or last[1] != 1:
            addend = self._evaluate_terms(others).index if others else 0
            factor = self._compute(Opcode.MULTIPLY_ADD, factor.index, self.encode_dim(last[1]), addend)
        self._expression_registers[terms] = factor
        return factor

    def _evaluate_monomial(self, monomial: Monomial) -> _Register:
        if len(monomial) == 1:
            return self._evaluate_atom(monomial[0])
        if monomial not in self._expression_registers:
            others = list(monomial)
            others.remove(last := max(monomial, key=lambda index: self._evaluate_atom(index).block.order))
            factors = self._evaluate_atom(last).index, self._evaluate_monomial(tuple(others)).index
            self._expression_registers[monomial] = self._compute(Opcode.MULTIPLY_ADD, *factors, 0)
        return self._expression_registers[monomial]

    def _evaluate_atom(self, index: int) -> _Register:
        pending = [index]  # the offsets in an arena nest too deeply for recursion
        while pending:
            if pending[-1] in self._atom_registers:
                pending.pop()
                continue
            atom = self._scope.atoms[pending[-1]]
            assert isinstance(atom, DerivedAtom), f"s{pending[-1]} is used before its definition"
            inner = [
                n for x in atom.operands if isinstance(x, SymbolicDim) for monomial, _ in x.terms for n in monomial
            ]
            if missing := [n for n in inner if n not in self._atom_registers]:
                pending += missing
            else:
                self._atom_registers[pending.pop()] = self._compute(
                    _OPCODES[atom.operation], *map(self.encode_dim, atom.operands)
                )
        return self._atom_registers[index]

    def _compute(self, opcode: Opcode, *operands: int) -> _Register:
        block = max([self._registers[decode_operand(operand)[0]].block for operand in operands], key=lambda x: x.order)
        register = self._allocate_register(block)
        self._append(block, opcode, register.index, operands)
        return register

    # Instructions.

    def _start_block(self) -> _Block:
        self._blocks.append(_Block(len(self._blocks), self._captures))
        return self._blocks[-1]

    def _allocate_register(self, block: _Block) -> _Register:
        self._registers.append(_Register(len(self._registers), block))
        return self._registers[-1]

    def _define(self, symbol: Symbol, block: _Block) -> int:
        register = self._atom_registers[symbol.index] = self._allocate_register(block)
        return register.index

    def _append(
        self, block: _Block, opcode: Opcode, field: int, operands: Sequence[int] = (), raw_words: Sequence[int] = ()
    ) -> None:
        block.words += [opcode | field << OPCODE_BITS, *raw_words, *operands]
        if block.captures is not None:
            indices = (decode_operand(operand)[0] for operand in operands)
            block.captures.update(n for n in indices if n and self._registers[n].block.captures is not block.captures)

    def _emit(self, opcode: Opcode, field: int = 0, *operands: int) -> None:
        self._append(self._blocks[-1], opcode, field, operands)

    def _emit_move(self, destination: int, operand: int) -> None:
        self._emit(Opcode.MULTIPLY_ADD, destination, operand, _ONE, 0)

    def _emit_jump_if_negative(self, operand: int) -> _Block:
        """Return the block of the jump, for `_jumps`."""
        self._append(block := self._start_block(), Opcode.JUMP_IF_NEGATIVE, 0, [operand])
        self._start_block()
        return block

    def _finish_definitions(self, block: _Block, symbols: Sequence[Symbol | None]) -> None:
        """Follow the block of some symbols' expressions by their guards, and then by the arenas that they size."""
        self._guard_blocks[block] = self._start_block()
        if arenas := [arena for symbol in symbols for arena in self._arenas.get(symbol, ())]:
            reservations, address_block = self._start_block(), self._start_block()
            for arena in arenas:
                register = self._allocate_memory_registers(address_block)
                self._atom_registers[arena.address.index] = self._registers[register]
                self._append(reservations, Opcode.RESERVE, register, [self.encode_dim(arena.nbytes)])
        self._start_block()

    def _allocate_memory_registers(self, block: _Block) -> int:
        first, *_ = (self._allocate_register(block).index for _ in range(plan_format.BLOCK_REGISTER_COUNT))
        self._memory_registers.append(first)
        return first

    def _encode_input_shapes(self, inputs: Sequence[MemRef]) -> list[list[int]]:
        """A symbol that several inputs share has one register for the first, and a guard for each other."""
        shapes: list[list[int]] = []
        seen: set[Dim] = set()
        for ref in inputs:
            shapes.append([])
            for size in ref.shape:
                if isinstance(size, SymbolicDim) and size in seen:
                    duplicate = self._scope.create_symbol(SymbolKind.PLAN, 0)  # no other plan of the scope defines it
                    self._define(duplicate, self._prologue)
                    self._scope.guards += [
                        x for x in (duplicate.dim - size, size - duplicate.dim) if isinstance(x, SymbolicDim)
                    ]
                    size = duplicate.dim
                seen.add(size)
                shapes[-1].append(self.encode_dim(size))
        return shapes

    # Nodes.

    def _encode_nodes(self, nodes: Sequence[Node]) -> None:
        for node in nodes:
            match node:
                case plan_ir.Call(kernel, arguments):
                    assert 0 < len(arguments) <= plan_format.MAX_CALL_ARGUMENTS
                    operands = [self._encode_address(x) if type(x) is MemRef else self.encode_dim(x) for x in arguments]  # type: ignore[arg-type]
                    self._kernel_words.append((self._blocks[-1], len(self._blocks[-1].words) + 1, kernel))
                    self._append(self._blocks[-1], Opcode.CALL, len(operands), operands, [0])
                case plan_ir.ParallelRegion():
                    self._encode_region(node)
                case plan_ir.Definition():
                    self._encode_definition(node)
                case plan_ir.If():
                    self._encode_if(node)
                case plan_ir.Loop():
                    self._encode_loop(node)
                case plan_ir.Store(destination, value):
                    self._emit(Opcode.STORE, 0, self._encode_address(destination), self.encode_dim(value))
                case plan_ir.Accumulate(counter, amount):
                    if counter not in self._named_registers:
                        self._named_registers[counter] = self._allocate_register(self._body).index
                        self._append(self._body, Opcode.MULTIPLY_ADD, self._named_registers[counter], [0, 0, 0])
                    register = self._named_registers[counter]
                    self._emit(Opcode.MULTIPLY_ADD, register, self.encode_dim(amount), _ONE, register)
                case plan_ir.Fail(message, invalid_value, dtype):
                    parts = [part if isinstance(part, str) else self.encode_dim(part) for part in message]
                    self.assertions.append(Assertion(parts, self.encode_dim(invalid_value), dtype.str))
                    self._emit(Opcode.CHECK, len(self.assertions), _MINUS_ONE)

    def _encode_definition(self, node: plan_ir.Definition) -> None:
        if isinstance(node, plan_ir.Assign) and isinstance(node.value, SymbolicDim):
            register, constant = decode_operand(self.encode_dim(node.value))
            if constant:
                register = self._compute(Opcode.MULTIPLY_ADD, encode_operand(register, constant), _ONE, 0).index
            self._atom_registers[node.symbol.index] = self._registers[register]
            return
        definition_block, block = self._start_block(), self._start_block()
        register = self._define(node.symbol, block)
        match node:
            case plan_ir.Load(_, source):
                self._append(
                    definition_block,
                    Opcode.LOAD,
                    register,
                    [self._encode_address(source), self.encode_dim(source.dtype.itemsize)],
                )
            case plan_ir.Split(_, size, task_index, task_count):
                operands = list(map(self.encode_dim, (size, task_index, task_count)))
                self._append(definition_block, Opcode.SPLIT, register, operands)
            case plan_ir.ReadClock():
                self._append(definition_block, Opcode.READ_CLOCK, register)
            case plan_ir.Reserve(_, memory_block, nbytes):
                if memory_block not in self._named_registers:
                    self._named_registers[memory_block] = self._allocate_memory_registers(definition_block)
                self._append(
                    definition_block, Opcode.RESERVE, self._named_registers[memory_block], [self.encode_dim(nbytes)]
                )
                self._append(
                    definition_block, Opcode.MULTIPLY_ADD, register, [self._named_registers[memory_block], _ONE, 0]
                )
        self._finish_definitions(block, [node.symbol])

    def _encode_region(self, region: plan_ir.ParallelRegion) -> None:
        task_count, header = self.encode_dim(region.task_count), self._start_block()
        self._captures = set()
        register = self._define(region.symbol, self._start_block())
        self._append(header, Opcode.PARALLEL, register, [task_count, 0, 0])
        self._start_block()
        self._encode_nodes(region.body)
        self._emit(Opcode.RETURN)
        self._captures = None
        self._regions.append((header, self._start_block()))

    def _encode_if(self, node: plan_ir.If) -> None:
        registers = [self._allocate_register(self._blocks[-1]).index for _ in node.results]
        skip = self._emit_jump_if_negative(self.encode_dim(node.condition))
        self._encode_nodes(node.if_true)
        if node.if_false or node.results:
            self._emit_phi_moves(registers, [phi.first for phi in node.results])
            skip, to_false_branch = self._emit_jump_if_negative(_MINUS_ONE), skip
            self._jumps.append((to_false_branch, self._blocks[-1]))
            self._encode_nodes(node.if_false)
            self._emit_phi_moves(registers, [phi.second for phi in node.results])
        self._jumps.append((skip, self._start_join_block(node.results, registers)))

    def _encode_loop(self, loop: plan_ir.Loop) -> None:
        if loop.info and not self._while_depth:
            self._emit(Opcode.START_LOOP, len(self.loops))
            self.loops.append(loop.info)
        registers = [self._allocate_register(self._blocks[-1]).index for _ in loop.carried]
        self._emit_phi_moves(registers, [phi.first for phi in loop.carried])
        head = self._start_join_block(loop.carried, registers)
        exit_jump = self._emit_jump_if_negative(self.encode_dim(loop.condition))
        self._while_depth += bool(loop.info)
        self._encode_nodes(loop.body)
        self._while_depth -= bool(loop.info)
        self._emit_phi_moves(registers, [phi.second for phi in loop.carried])
        if loop.info:
            self._emit(Opcode.POLL)
        self._jumps += [(self._emit_jump_if_negative(_MINUS_ONE), head), (exit_jump, self._blocks[-1])]

    def _start_join_block(self, phis: Sequence[Phi], registers: Sequence[int]) -> _Block:
        block = self._start_block()
        for phi, index in zip(phis, registers, strict=True):
            self._registers[index] = self._atom_registers[phi.symbol.index] = _Register(index, block)
        self._finish_definitions(block, [phi.symbol for phi in phis])
        return block

    def _emit_phi_moves(self, registers: Sequence[int], values: Sequence[Dim]) -> None:
        operands = list(map(self.encode_dim, values))
        for index, operand in enumerate(operands):
            if decode_operand(operand)[0] in registers[:index]:  # an earlier move would overwrite it
                operands[index] = self._allocate_register(self._blocks[-1]).index
                self._emit_move(operands[index], operand)
        for register, operand in zip(registers, operands, strict=True):
            self._emit_move(register, operand)
