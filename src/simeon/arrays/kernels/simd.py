"""Raw pointers and machine-width vectors for Numba, which offers neither.

LLVM vectorises simple loops by itself. It will not hold a tile of accumulators in registers or
unroll a sorting network across columns, and those two decide the speed.
"""

from collections.abc import Callable
from contextlib import suppress
from typing import Any

import llvmlite.binding
import numba
from llvmlite import ir
from numba.core import cgutils, types
from numba.extending import intrinsic, models, register_model

_FEATURES = numba.config.CPU_FEATURES
if _FEATURES is None:
    _FEATURES = llvmlite.binding.get_host_cpu_features().flatten()
VECTOR_BYTES = 64 if "+avx512f" in _FEATURES else 32 if "+avx" in _FEATURES else 16


def kernel(function: Callable[..., Any]) -> Any:
    """Compile on first use, release the GIL, and keep the machine code for later processes."""
    compiled = numba.njit(nogil=True, error_model="numpy", fastmath={"contract"})(function)
    # Beside the source, or else in the user's cache. If neither is writable, each process compiles.
    with suppress(RuntimeError):
        compiled.enable_caching()
    return compiled


helper: Any = numba.njit(error_model="numpy", fastmath={"contract"}, forceinline=True)


class Vector(types.Type):
    """One SIMD register of floats."""

    def __init__(self, dtype: Any) -> None:
        self.dtype = dtype
        self.lanes = 8 * VECTOR_BYTES // dtype.bitwidth
        super().__init__(name=f"Vector({dtype})")


@register_model(Vector)
class _VectorModel(models.PrimitiveModel):
    def __init__(self, manager: Any, vector: Vector) -> None:
        element = manager.lookup(vector.dtype).get_value_type()
        super().__init__(manager, vector, ir.VectorType(element, vector.lanes))


def _element(context: Any, builder: Any, base: Any, index: Any, vector: Vector) -> Any:
    where = builder.gep(base, [index])
    return builder.bitcast(where, context.get_value_type(vector).as_pointer())


@intrinsic
def pointer(_: Any, address: Any, scalar: Any) -> Any:
    """A pointer to `address`, typed by a NumPy scalar class or like another pointer."""
    result = types.CPointer(scalar.dtype)

    def generate(context: Any, builder: Any, _: Any, args: Any) -> Any:
        return builder.inttoptr(args[0], context.get_value_type(result))

    return result(address, scalar), generate


@intrinsic
def start_of(_: Any, array: Any) -> Any:
    """A pointer to an array's first element. Unlike a slice, it costs no reference count."""

    def generate(context: Any, builder: Any, _: Any, args: Any) -> Any:
        return context.make_array(array)(context, builder, args[0]).data

    return types.CPointer(array.dtype)(array), generate


@intrinsic
def ahead(_: Any, base: Any, count: Any) -> Any:
    """The pointer `count` elements further on."""
    return base(base, types.intp), lambda _, builder, __, args: builder.gep(args[0], [args[1]])


@intrinsic
def prefetch(_: Any, base: Any, index: Any) -> Any:
    """Ask for a cache line. Any address is safe: a prefetch never faults."""

    def generate(context: Any, builder: Any, _: Any, args: Any) -> Any:
        i32 = cgutils.int32_t
        kind = ir.FunctionType(ir.VoidType(), [cgutils.voidptr_t, i32, i32, i32])
        function = cgutils.get_or_insert_function(builder.module, kind, "llvm.prefetch.p0")
        read, nearest, data = i32(0), i32(3), i32(1)
        where = builder.bitcast(builder.gep(args[0], [args[1]]), cgutils.voidptr_t)
        builder.call(function, [where, read, nearest, data])
        return context.get_dummy_value()

    return types.void(base, types.intp), generate


@intrinsic
def reinterpret(_: Any, value: Any, scalar: Any) -> Any:
    """The same bits as another scalar type of the same width."""

    def generate(context: Any, builder: Any, _: Any, args: Any) -> Any:
        return builder.bitcast(args[0], context.get_value_type(scalar.dtype))

    return scalar.dtype(value, scalar), generate


@intrinsic
def narrow(_: Any, value: Any, base: Any) -> Any:
    """A number as the float type that `base` points to."""

    def generate(context: Any, builder: Any, _: Any, args: Any) -> Any:
        return context.cast(builder, args[0], value, base.dtype)

    return base.dtype(value, base), generate


@intrinsic
def lanes(_: Any, base: Any) -> Any:
    count = Vector(base.dtype).lanes
    return types.intp(base), lambda context, *_: context.get_constant(types.intp, count)


@intrinsic
def load(_: Any, base: Any, index: Any) -> Any:
    vector = Vector(base.dtype)

    def generate(context: Any, builder: Any, _: Any, args: Any) -> Any:
        return builder.load(_element(context, builder, args[0], args[1], vector), align=1)

    return vector(base, types.intp), generate


@intrinsic
def store(_: Any, base: Any, index: Any, vector: Any) -> Any:
    def generate(context: Any, builder: Any, _: Any, args: Any) -> Any:
        builder.store(args[2], _element(context, builder, args[0], args[1], vector), align=1)
        return context.get_dummy_value()

    return types.void(base, types.intp, vector), generate


@intrinsic
def splat(_: Any, value: Any) -> Any:
    """A vector with `value` in every lane."""
    vector = Vector(value)

    def generate(context: Any, builder: Any, _: Any, args: Any) -> Any:
        blank = ir.Constant(context.get_value_type(vector), None)
        first = builder.insert_element(blank, args[0], cgutils.int32_t(0))
        lane_zero = ir.Constant(ir.VectorType(cgutils.int32_t, vector.lanes), None)
        return builder.shuffle_vector(first, blank, lane_zero)

    return vector(value), generate


@intrinsic
def multiply_add(_: Any, a: Any, b: Any, c: Any) -> Any:
    def generate(_: Any, builder: Any, __: Any, args: Any) -> Any:
        product = builder.fmul(args[0], args[1], flags=["contract"])
        return builder.fadd(product, args[2], flags=["contract"])

    return a(a, b, c), generate


@intrinsic
def ordered(_: Any, a: Any, b: Any) -> Any:
    """The lane-wise minimum and maximum."""
    pair = types.UniTuple(a, 2)

    def generate(context: Any, builder: Any, _: Any, args: Any) -> Any:
        picks = [builder.select(builder.fcmp_ordered(op, *args), *args) for op in "<>"]
        return context.make_tuple(builder, pair, picks)

    return pair(a, b), generate


@intrinsic
def minus(_: Any, a: Any, b: Any) -> Any:
    return a(a, b), lambda _, builder, __, args: builder.fsub(*args)


@intrinsic
def lanes_over(_: Any, vector: Any, limit: Any) -> Any:
    """A bit for each lane that is NaN, or past the limit in magnitude."""

    def generate(_: Any, builder: Any, __: Any, args: Any) -> Any:
        name = f"llvm.fabs.v{vector.lanes}f{vector.dtype.bitwidth}"
        kind = ir.FunctionType(args[0].type, [args[0].type])
        size = builder.call(cgutils.get_or_insert_function(builder.module, kind, name), args[:1])
        over = builder.fcmp_unordered(">", size, args[1])
        return builder.zext(builder.bitcast(over, ir.IntType(vector.lanes)), ir.IntType(64))

    return types.int64(vector, limit), generate


@intrinsic
def total(_: Any, vector: Any) -> Any:
    """The sum of the lanes."""

    def generate(_: Any, builder: Any, __: Any, args: Any) -> Any:
        value, width = args[0], vector.lanes
        while width > 1:
            width //= 2
            index = ir.VectorType(cgutils.int32_t, width)
            halves = (index(list(range(start, start + width))) for start in (0, width))
            value = builder.fadd(*(builder.shuffle_vector(value, value, h) for h in halves))
        return builder.extract_element(value, cgutils.int32_t(0))

    return vector.dtype(vector), generate
