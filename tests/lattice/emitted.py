"""Runs the code that an intrinsic would emit for another processor."""

import ctypes

import numpy as np
import pytest
from llvmlite import binding, ir


def run_emitted(emit, features, *arguments, is_portable=False):
    """Arrays become pointers to bytes. Portable code has none of those features' own instructions."""
    host, long = binding.get_host_cpu_features(), ir.IntType(64)
    if not is_portable and not all(host.get(feature) for feature in features.split()):
        pytest.skip(f"this processor has no {features}")
    kinds = [ir.IntType(8).as_pointer() if isinstance(own, np.ndarray) else long for own in arguments]
    function = ir.Function(ir.Module(), ir.FunctionType(long, kinds), "emitted")
    builder = ir.IRBuilder(function.append_basic_block())
    builder.ret(emit(builder, {f"+{feature}" for feature in features.split()}, *function.args) or long(0))
    binding.initialize_native_target()
    binding.initialize_native_asmprinter()
    machine = binding.Target.from_default_triple().create_target_machine(features=host.flatten())
    engine = binding.create_mcjit_compiler(binding.parse_assembly(str(function.module)), machine)
    engine.finalize_object()
    call = ctypes.CFUNCTYPE(*[ctypes.c_int64] * (1 + len(kinds)))(engine.get_function_address("emitted"))
    return call(*(own.ctypes.data if isinstance(own, np.ndarray) else own for own in arguments))
