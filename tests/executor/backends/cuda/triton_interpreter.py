"""Runs our real Triton kernels on CPU tensors, without setting `TRITON_INTERPRET` for the whole process."""

import contextlib
import functools
import importlib
from unittest import mock

import numpy as np
import pytest

from executor.backends.cuda import triton_kernels


@contextlib.contextmanager
def interpreting():
    triton = pytest.importorskip("triton")
    interpreter = importlib.import_module("triton.runtime.interpreter")
    interpreted = functools.cache(interpreter.InterpretedFunction)

    def launch(name, grid, *arguments, num_warps=4, **constants):
        module, function = name.split(".")
        kernel = getattr(importlib.import_module(f"{triton_kernels.__name__}.{module}"), function)
        interpreted(kernel.fn)[grid](*arguments, **constants)

    def call(function, *arguments, **options):
        return interpreted(function.fn).rewrite()(*arguments, **options)

    with (
        mock.patch.object(triton_kernels, "launch", launch),
        mock.patch.object(triton.JITFunction, "__call__", call),
        np.errstate(all="ignore"),
    ):
        # A launch patches the language only as our kernels import it, and not as Triton's own functions do.
        patches = interpreter._patch_lang(triton.language.zeros.fn)
        try:
            yield
        finally:
            patches.restore()
