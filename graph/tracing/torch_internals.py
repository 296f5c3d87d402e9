"""The private names of PyTorch that the tracer needs. They are why setup.cfg bounds its version."""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Iterator
from typing import Any

import torch

from relay_gym.core.errors import Error

try:
    from torch._C import (
        DispatchKey,
        _AutoDispatchBelowAutograd,
        _dispatch_has_kernel,
        _dispatch_has_kernel_for_dispatch_key,
    )
    from torch._decomp import decomposition_table
    from torch.utils._python_dispatch import TorchDispatchMode, _disable_current_modes
except ImportError as error:
    raise Error(
        f"PyTorch {torch.__version__} cannot be traced: {error}. "
        "Install a version that relay-gym's requirements allow"
    ) from None

without_modes = _disable_current_modes


class DispatchMode(TorchDispatchMode):  # type: ignore[no-untyped-call]
    @classmethod
    def _should_skip_dynamo(cls) -> bool:
        return False  # Skipping it would import it, which takes seconds.


@contextlib.contextmanager
def as_a_compiler() -> Iterator[None]:
    """Bypass autograd, which would split an operator such as `linear` before a mode sees it.

    `inference_mode` does so too, but a tensor that a module caches in it can never be trained with.
    Libraries ask `torch.compiler.is_compiling()` whether to skip checks that read data.
    """
    before = torch.compiler._is_compiling_flag
    torch.compiler._is_compiling_flag = True
    try:
        with _AutoDispatchBelowAutograd():
            yield
    finally:
        torch.compiler._is_compiling_flag = before


def schema(op: Any) -> Any:
    return op._schema


def decomposition(op: Any) -> Any:
    """PyTorch's function that computes an operator from others, or None."""
    return decomposition_table.get(op) or getattr(op, "impl_aten", None)


@functools.cache
def is_composite(op: Any) -> bool:
    """`op.has_kernel_for_dispatch_key` would also count Python kernels, which `_op_dk` lacks."""
    name, key = op.name(), DispatchKey.CompositeImplicitAutograd
    return _dispatch_has_kernel(name) and _dispatch_has_kernel_for_dispatch_key(name, key)


def run_composite(op: Any, *args: Any, **kwargs: Any) -> Any:
    """What eager PyTorch does for an operator. With oneDNN, an LSTM would be one opaque call."""
    before = torch._C._get_mkldnn_enabled()
    torch._C._set_mkldnn_enabled(before and "lstm" not in op.__name__)
    try:
        return op._op_dk(DispatchKey.CompositeImplicitAutograd, *args, **kwargs)
    finally:
        torch._C._set_mkldnn_enabled(before)
