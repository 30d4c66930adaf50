"""Takes out of Triton's interpreter costs that are over half of its time, and that check nothing."""

import dataclasses
import functools

import numpy as np


@functools.cache
def speed_up():
    from triton.runtime import interpreter

    # Its tests for overflow end in assertions that are off.
    builder = interpreter.interpreter_builder
    builder.options = dataclasses.replace(builder.options, sanitize_overflow=False)

    # It builds a table of all types at each load.
    of_scalar = functools.cache(interpreter._get_np_dtype)
    interpreter._get_np_dtype = lambda dtype: (
        np.dtype(np.uint64) if dtype.scalar.is_ptr() else of_scalar(dtype.scalar)
    )

    # It patches the whole language at each call of a device function. Once a launch does for each module.
    launch, patch, patched = interpreter.GridExecutor.__call__, interpreter._patch_lang, set()

    def launch_afresh(*arguments, **options):
        patched.clear()
        return launch(*arguments, **options)

    def patch_once(function):
        if function.__module__ not in patched:
            patched.add(function.__module__)
            return patch(function)

    interpreter.GridExecutor.__call__, interpreter._patch_lang = launch_afresh, patch_once
