"""How the kernels are compiled and cached, and the two things they need that Numba lacks."""

import zlib
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import Any

from llvmlite import ir
from numba import njit, types
from numba.core.ccallback import CFunc
from numba.extending import intrinsic

from pplkit.graph.evaluators import opcodes

# Numba notices changes only to the file that defines a function, so these go into its name.
_VERSION = zlib.crc32(Path(__file__).read_bytes() + Path(opcodes.__file__).read_bytes())

type Decorator = Callable[[Any], Any]


def inner(**options: Any) -> Decorator:
    """For a function that only compiled code calls. It is cached as part of its caller."""
    return njit(
        error_model="numpy", no_cpython_wrapper=True, no_cfunc_wrapper=True, _nrt=False, **options
    )


def _cached(compiled: Any) -> Any:
    with suppress(RuntimeError):  # no folder can be written, so each process compiles anew
        compiled.enable_caching()
    return compiled


def for_python(signature: Any, **options: Any) -> Decorator:
    """For a function that Python calls. It releases the GIL."""

    def decorate(function: Any) -> Any:
        function.__qualname__ += f"_{_VERSION:x}"
        jit = njit(nogil=True, error_model="numpy", no_cfunc_wrapper=True, **options)
        compiled = _cached(jit(function))
        compiled.compile(signature)
        compiled.disable_compile()
        return compiled

    return decorate


def for_c(signature: Any, **options: Any) -> Decorator:
    """For a function that is called by its `address`, so that no caller compiles it again."""

    def decorate(function: Any) -> Any:
        function.__qualname__ += f"_{_VERSION:x}"
        flags = {"error_model": "numpy", "_nrt": False, **options}
        compiled = _cached(CFunc(function, (signature.args, signature.return_type), {}, flags))
        compiled.compile()
        return compiled

    return decorate


@intrinsic
def pointer(context: Any, address: Any, kind: Any) -> Any:
    """An address as a pointer to numbers of that NumPy type."""
    result = types.CPointer(kind.dtype)

    def code(target: Any, builder: Any, signature: Any, args: Any) -> Any:
        return builder.inttoptr(args[0], target.get_value_type(result))

    return result(types.uint64, kind), code


@intrinsic
def call(context: Any, address: Any, arguments: Any) -> Any:
    """Call the C function at an address with a tuple of addresses or 64-bit integers."""

    def code(target: Any, builder: Any, signature: Any, args: Any) -> Any:
        values = [builder.extract_value(args[1], i) for i in range(len(arguments))]
        kind = ir.FunctionType(ir.IntType(64), [value.type for value in values])
        return builder.call(builder.inttoptr(args[0], kind.as_pointer()), values)

    return types.int64(types.uint64, arguments), code
