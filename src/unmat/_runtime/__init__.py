"""What operators are built on. Only ``cpu`` and ``simd`` bring Numba, so they are imported by name."""

from .backend import Backend, Implementation, check_backend, choose_implementation, chooser, default_backend
from .derivatives import first_order, needs_derivative, without_derivative
from .launch import FLOAT_TYPES, Fields, Kernel, Launch, per_shape
from .linear import define_linear_op, is_unrecorded, may_be_differentiated
from .memory import Region, address, aligned, allocate, allocator, contiguous
from .ops import INTERCEPTOR, PLAIN_TENSORS, define_op, is_watched, uncompiled
from .precision import is_autocasting, product_dtype, rounds_float32_products, without_autocast
from .registry import kernel_variants
from .sizes import cdiv, next_power_of_two, slices
from .source import Constants
from .streams import current_stream, is_capturing
from .tuning import read_table
from .vmap import vmap_rule

__all__ = [
    "FLOAT_TYPES", "INTERCEPTOR", "PLAIN_TENSORS", "Backend", "Constants", "Fields", "Implementation",
    "Kernel", "Launch", "Region", "address", "aligned", "allocate", "allocator", "cdiv", "check_backend",
    "choose_implementation", "chooser", "contiguous", "current_stream", "default_backend",
    "define_linear_op", "define_op", "first_order", "is_autocasting", "is_capturing", "is_unrecorded",
    "is_watched", "kernel_variants", "may_be_differentiated", "needs_derivative", "next_power_of_two",
    "per_shape", "product_dtype", "read_table", "rounds_float32_products", "slices", "uncompiled",
    "vmap_rule", "without_autocast", "without_derivative",
]  # fmt: skip
