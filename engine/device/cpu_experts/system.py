"""What compiled threads need of the CPU and of Linux: atomics, a clock, sleep, and calls by address.

Nothing here takes the GIL. The engine's thread may hold it while it waits for the GPU, which may be
waiting for these threads.
"""

import time
from functools import partial

from llvmlite import ir
from numba import njit, types
from numba.core import cgutils
from numba.extending import intrinsic

from engine.device.cpu_experts.simd import load, store

_COMPILE_OPTIONS = {"_nrt": False, "error_model": "numpy", "no_cfunc_wrapper": True}
entry_point = njit(nogil=True, **_COMPILE_OPTIONS)
"""Compiles a function that Python calls. It cannot allocate, and counts no references."""
compiled = njit(no_cpython_wrapper=True, **_COMPILE_OPTIONS)
"""The same, for a function that only compiled code calls."""
inlined = partial(njit, no_cpython_wrapper=True, forceinline=True, **_COMPILE_OPTIONS)
"""Without a signature, Numba compiles such a function anew for each constant that it is called with."""

_NS_PER_S = 10**9
_CLOCK_MONOTONIC = time.CLOCK_MONOTONIC
_SYS_FUTEX = 202
_FUTEX_WAIT_PRIVATE = 128
_FUTEX_WAKE_PRIVATE = 129
_ALL_WAITERS = 2**31 - 1

yield_cpu = types.ExternalFunction("sched_yield", types.int32())
_clock_gettime = types.ExternalFunction("clock_gettime", types.int32(types.int32, types.int64))
_syscall = types.ExternalFunction("syscall", types.int64(*[types.int64] * 5))


def _element(context, builder, signature, arguments):
    """Returns a pointer to `array[index]`, which are the first two arguments."""
    array_type = signature.args[0]
    array = context.make_array(array_type)(context, builder, arguments[0])
    return cgutils.get_item_pointer(context, builder, array_type, array, [arguments[1]])


@intrinsic
def atomic_load(_, array, index):
    def generate(context, builder, signature, arguments):
        pointer = _element(context, builder, signature, arguments)
        return builder.load_atomic(pointer, "acquire", align=array.dtype.bitwidth // 8)

    return array.dtype(array, types.int64), generate


@intrinsic
def atomic_store(_, array, index, value):
    def generate(context, builder, signature, arguments):
        pointer = _element(context, builder, signature, arguments)
        builder.store_atomic(arguments[2], pointer, "release", align=array.dtype.bitwidth // 8)

    return types.void(array, types.int64, array.dtype), generate


@intrinsic
def atomic_add(_, array, index, value):
    """Returns the old value."""

    def generate(context, builder, signature, arguments):
        pointer = _element(context, builder, signature, arguments)
        return builder.atomic_rmw("add", pointer, arguments[2], "acq_rel")

    return array.dtype(array, types.int64, array.dtype), generate


@intrinsic
def compare_and_swap(_, array, index, expected, value):
    """Returns whether the element was as expected, and so has been replaced."""

    def generate(context, builder, signature, arguments):
        pointer = _element(context, builder, signature, arguments)
        return builder.extract_value(builder.cmpxchg(pointer, *arguments[2:], "acq_rel", "acquire"), 1)

    return types.boolean(array, types.int64, array.dtype, array.dtype), generate


@intrinsic
def pause(_):
    """Tells the core that this thread is spinning."""

    def generate(context, builder, signature, arguments):
        function_type = ir.FunctionType(ir.VoidType(), [])
        builder.call(cgutils.get_or_insert_function(builder.module, function_type, "llvm.x86.sse2.pause"), [])

    return types.void(), generate


@intrinsic
def call(_, address, arguments):
    """Calls a `cfunc` that returns nothing. The arguments, in a tuple, must have exactly its types."""

    def generate(context, builder, signature, values):
        unpacked = cgutils.unpack_tuple(builder, values[1])
        function_type = ir.FunctionType(ir.VoidType(), [value.type for value in unpacked])
        builder.call(builder.inttoptr(values[0], function_type.as_pointer()), unpacked)

    return types.void(types.int64, arguments), generate


@intrinsic(prefer_literal=True)
def stack_bytes(_, nbytes):
    """Returns the address of memory in the caller's frame."""

    def generate(context, builder, signature, arguments):
        memory = cgutils.alloca_once(builder, ir.IntType(64), size=nbytes.literal_value // 8)
        return builder.ptrtoint(memory, ir.IntType(64))

    return types.int64(nbytes), generate


@compiled
def now_ns():
    timespec = stack_bytes(16)
    _clock_gettime(_CLOCK_MONOTONIC, timespec)
    return load(types.int64, timespec) * _NS_PER_S + load(types.int64, timespec + 8)


@compiled
def sleep_while_equal(word, value, timeout_ns):
    """Sleeps until `wake_all`, unless the int32 array's first element no longer has this value."""
    timespec = stack_bytes(16)
    store(timespec, timeout_ns // _NS_PER_S)
    store(timespec + 8, timeout_ns % _NS_PER_S)
    _syscall(_SYS_FUTEX, word.ctypes.data, _FUTEX_WAIT_PRIVATE, value, timespec)


@entry_point
def wake_all(word):
    """Changes the word, and wakes the threads that sleep on it."""
    atomic_add(word, 0, 1)
    _syscall(_SYS_FUTEX, word.ctypes.data, _FUTEX_WAKE_PRIVATE, _ALL_WAITERS, 0)
