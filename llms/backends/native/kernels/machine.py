"""Pointers, atomics and calls: what kernels need from LLVM, apart from vectors."""

import operator
from collections.abc import Callable
from typing import Any

from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.extending import intrinsic, overload

from llms.backends.native.kernels.processor import IS_ARM, IS_X86

# Types that exist only inside compiled code.
Pointer = Any
Record = Any

I32, I64 = ir.IntType(32), ir.IntType(64)


def instruction(describe: Callable[..., tuple[Any, Callable[..., Any]]]) -> Any:
    """Makes an intrinsic of `describe(*argument_types)`, which gives a signature and `emit(builder, *values)`."""

    def typer(_: Any, *argument_types: Any) -> Any:
        signature, emit = describe(*argument_types)

        def lower(context: Any, builder: Any, _: Any, packed: Any) -> Any:
            values = [
                context.cast(builder, value, given, wanted)
                for value, given, wanted in zip(
                    cgutils.unpack_tuple(builder, packed[0]), argument_types, signature.args, strict=True
                )
            ]
            result = emit(builder, *values)
            if signature.return_type == types.void:
                return context.get_dummy_value()
            return builder.bitcast(result, context.get_value_type(signature.return_type))

        return signature.return_type(types.StarArgTuple.from_types(argument_types)), lower

    typer.__name__ = describe.__name__
    return intrinsic(typer)


def call_named(builder: Any, name: str, returns: Any, *values: Any) -> Any:
    kind = ir.FunctionType(returns, [value.type for value in values])
    return builder.call(cgutils.get_or_insert_function(builder.module, kind, name), values)


@instruction
def pointer(address: Any, element: Any) -> Any:
    return types.CPointer(element.instance_type)(types.intp, element), _to_pointer


@instruction
def record(address: Any, layout: Any) -> Any:
    """The structure at an address. `layout` is a NumPy structured type."""
    return layout.dtype(types.intp, layout), _to_pointer


def _to_pointer(builder: Any, address: Any, _: Any = None) -> Any:
    return builder.inttoptr(address, I64.as_pointer())


@instruction
def _advance(start: Any, count: Any) -> Any:
    return start(start, types.intp), lambda builder, start, count: builder.gep(start, [count])


@overload(operator.add)
def _pointer_arithmetic(start, count):  # type: ignore[no-untyped-def]  # Numba wants it to match the lambda
    return (lambda start, count: _advance(start, count)) if isinstance(start, types.CPointer) else None


@instruction
def item_size(start: Any) -> Any:
    return types.intp(start), lambda *_: I64(start.dtype.bitwidth // 8)


@instruction
def prefetch(address: Any) -> Any:
    """Asks for a cache line. Any address is safe."""

    def emit(builder: Any, address: Any) -> None:
        read, every_level, data = I32(0), I32(3), I32(1)
        call_named(builder, "llvm.prefetch.p0", ir.VoidType(), _to_pointer(builder, address), read, every_level, data)

    return types.void(types.intp), emit


@instruction
def forget_memory() -> Any:
    """Emits nothing, but stops LLVM from carrying values of memory in registers past this point."""
    kind = ir.FunctionType(ir.VoidType(), [])
    return types.void(), lambda builder: builder.asm(kind, "", "~{memory}", [], side_effect=True)


@instruction
def atomic_load(cell: Any) -> Any:
    return types.int64(cell), lambda builder, cell: builder.load_atomic(cell, "acquire", 8)


@instruction
def atomic_store(cell: Any, value: Any) -> Any:
    return types.void(cell, types.int64), lambda builder, cell, value: builder.store_atomic(value, cell, "release", 8)


@instruction
def atomic_increment(cell: Any) -> Any:
    """Returns the new value."""
    return types.int64(cell), lambda builder, cell: builder.add(
        builder.atomic_rmw("add", cell, I64(1), "acq_rel"), I64(1)
    )


@instruction
def compare_and_swap(cell: Any, old: Any, new: Any) -> Any:
    def emit(builder: Any, cell: Any, old: Any, new: Any) -> Any:
        return builder.extract_value(builder.cmpxchg(cell, old, new, "acq_rel", "acquire"), 1)

    return types.boolean(cell, types.int64, types.int64), emit


@instruction
def pause() -> Any:
    """Tells the core that this is a waiting loop."""

    def emit(builder: Any) -> None:
        if IS_X86:
            call_named(builder, "llvm.x86.sse2.pause", ir.VoidType())
        elif IS_ARM:
            # Arm's `yield` does nothing on most cores. Emptying the pipeline takes about as long as x86's `pause`.
            call_named(builder, "llvm.aarch64.isb", ir.VoidType(), I32(15))

    return types.void(), emit


@instruction
def yield_core() -> Any:
    """Lets another thread have this core, if one is waiting for it."""
    return types.void(), lambda builder: call_named(builder, "sched_yield", I32)


@instruction
def call(address: Any, *arguments: Any) -> Any:
    """Calls the machine code at an address, with integer arguments."""

    def emit(builder: Any, address: Any, *values: Any) -> None:
        kind = ir.FunctionType(ir.VoidType(), [I64] * len(values))
        builder.call(builder.inttoptr(address, kind.as_pointer()), values)

    return types.void(types.intp, *[types.intp] * len(arguments)), emit


def unrolled(body: Any, count: int) -> Any:
    """An intrinsic `f(*arguments)` that calls the kernel `body(n, *arguments)` for each constant n below `count`."""

    def typer(typing_context: Any, *argument_types: Any) -> Any:
        call_body = _caller(typing_context, body, (types.intp, *argument_types))

        def lower(context: Any, builder: Any, _: Any, packed: Any) -> Any:
            for number in range(count):
                call_body(context, builder, [I64(number), *cgutils.unpack_tuple(builder, packed[0])])
            return context.get_dummy_value()

        return types.void(types.StarArgTuple.from_types(argument_types)), lower

    return intrinsic(typer)


def switch(variants: list[Any]) -> Any:
    """An intrinsic `f(n, arguments)` that calls the kernel `variants[n - 1]` with the tuple `arguments`."""

    def typer(typing_context: Any, number: Any, arguments: Any) -> Any:
        callers = [_caller(typing_context, variant, tuple(arguments)) for variant in variants]

        def lower(context: Any, builder: Any, _: Any, values: Any) -> Any:
            after = builder.append_basic_block()
            jump = builder.switch(values[0], after)
            for case, call_variant in enumerate(callers, start=1):
                jump.add_case(case, block := builder.append_basic_block())
                builder.position_at_end(block)
                call_variant(context, builder, cgutils.unpack_tuple(builder, values[1]))
                builder.branch(after)
            builder.position_at_end(after)
            return context.get_dummy_value()

        return types.void(types.intp, arguments), lower

    return intrinsic(typer)


def _caller(typing_context: Any, function: Any, argument_types: tuple[Any, ...]) -> Callable[..., Any]:
    callee = types.Dispatcher(function)
    signature = callee.get_call_type(typing_context, argument_types, {})
    return lambda context, builder, values: context.get_function(callee, signature)(builder, values)
