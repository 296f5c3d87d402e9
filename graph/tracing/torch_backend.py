"""The PyTorch back end: a dispatch mode that records ATen's operators as they run.

High-level operators such as `linear` reach the mode whole. One without a rule is replaced by
PyTorch's own decomposition of it.
"""

from __future__ import annotations

import contextlib
import functools
import itertools
from collections.abc import Callable, Iterator
from typing import Any
from weakref import WeakKeyDictionary

import numpy as np
import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from relay_gym.graph.ir import DTYPES, Array, TensorType
from relay_gym.graph.tracing import errors, torch_internals, torch_layers, torch_rules
from relay_gym.graph.tracing.errors import OperandError, TraceError, Untranslatable
from relay_gym.graph.tracing.memory import Inputs, Memory, View
from relay_gym.graph.tracing.nesting import closed_over, leaves, mapped
from relay_gym.graph.tracing.rules import translate
from relay_gym.graph.tracing.shapes import broadcast_to
from relay_gym.graph.tracing.terms import Term, cast, constant, leaf
from relay_gym.graph.tracing.torch_internals import is_composite, run_composite, schema

RULES = torch_rules.RULES | torch_layers.RULES

_ABOUT_STORAGE = {"dtype", "layout", "device", "pin_memory", "memory_format", "non_blocking"}
_READS = {"_local_scalar_dense": ".item()", "equal": "torch.equal", "allclose": "torch.allclose"}
_CHECKS = {"_assert_async", "_assert_tensor_metadata", "_assert_scalar"}
_TO_NUMPY = {"numpy": ".numpy()", "__array__": "NumPy", "__dlpack__": "DLPack"}
_TO_PYTHON = {
    "__bool__": errors.BRANCH,
    "__index__": "an index or a size",
    **{f"__{name}__": f"{name}()" for name in ("int", "float", "complex")},
    **{name: f".{name}()" for name in ("item", "tolist", "apply_", "map_")},
}
_FROM_LISTS = {"tensor", "as_tensor", "asarray", "new_tensor", "new"}
_MAX_DEPTH = 24  # Some decompositions lead back to the operator that they replace.
_EVAL = "If a module is in training mode, call .eval() on it first."


def _view(tensor: Tensor) -> View:
    dtype = str(tensor.dtype).removeprefix("torch.")
    return View(tuple(tensor.shape), tensor.stride(), int(tensor.storage_offset()), dtype)


def _place(tensor: Tensor) -> View:
    return _view(tensor)._replace(offset=tensor.data_ptr() // tensor.element_size())


@contextlib.contextmanager
def _without_gradients() -> Iterator[None]:
    """Also out of the caller's inference mode, so that what a module caches can be trained with."""
    with torch.inference_mode(False), torch.no_grad():
        yield


def _storage(tensor: Tensor) -> Any:
    if tensor.layout != torch.strided or tensor.is_nested or tensor.is_meta:
        raise TraceError("a sparse, nested or meta tensor cannot be traced")
    return tensor.untyped_storage()


def _array(tensor: Tensor, name: str = "a value") -> Array:
    if (dtype := _view(tensor).dtype) not in DTYPES:
        raise TraceError(f"{name} has the dtype {dtype}, which graphs lack. Try .float()")
    return tensor.numpy(force=True)


def _tensors(nest: Any) -> list[Tensor]:
    return [item for item in leaves(nest) if isinstance(item, Tensor)]


class TorchTracer(torch_internals.DispatchMode):
    """One trace. A tensor is known by its storage, which is in one of three tables."""

    def __init__(self, program: Callable[..., Any]) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        for _, module in closed_over(program, torch.nn.Module).values():
            if any(map(torch.nn.parameter.is_lazy, module.parameters())):
                raise TraceError(
                    f"{type(module).__name__} has lazy parameters: run it once before tracing"
                )
        self.moved_an_example = False
        """Whether an example is a view, with other elements around or between its own."""
        self._traced: WeakKeyDictionary[Any, Memory] = WeakKeyDictionary()
        """The inputs, and what the graph computes."""
        self._constants: WeakKeyDictionary[Any, View] = WeakKeyDictionary()
        """What was made during the trace and is known now, with the view that spans it."""
        self._weights: WeakKeyDictionary[Any, dict[View, Term]] = WeakKeyDictionary()
        """What existed before the trace. It must not change."""
        surroundings: list[tuple[str, Tensor]] = [
            (name, tensor)
            for name, tensor in closed_over(program, Tensor, _members).values()
            if tensor.layout == torch.strided and not torch.nn.parameter.is_lazy(tensor)
        ]
        self._names = {(id(_storage(x)), _view(x)): name for name, x in reversed(surroundings)}
        self.inputs = Inputs([(name, _place(x)) for name, x in surroundings if x.numel()])
        self._depth = 0

    def input(self, name: str, example: Any) -> Any:
        if not isinstance(example, Tensor):
            return example
        _storage(example)
        self.moved_an_example |= bool(example.storage_offset()) or not example.is_contiguous()
        array, tensor = _array(example, name), self.copy(example)
        self._traced[_storage(tensor)] = self.inputs.add(
            name, array, _place(example), _view(tensor)
        )
        return tensor

    @staticmethod
    def copy(example: Any) -> Any:
        """With the example's strides, since they decide whether `reshape` gives a view."""
        if not isinstance(example, Tensor):
            return example
        with _without_gradients():
            if _view(example).repeats():
                return example.clone(memory_format=torch.contiguous_format)
            return example.new_empty_strided(example.shape, example.stride()).copy_(example)

    @staticmethod
    def array(thing: Any) -> Any:
        """The data of a result of the untraced program. Anything else stays as it is."""
        return _array(thing) if isinstance(thing, Tensor) else thing

    @staticmethod
    @contextlib.contextmanager
    def untraced() -> Iterator[None]:
        """Without the transformer's fast path, which leaves zeros where the padding is."""
        before = torch.backends.mha.get_fastpath_enabled()
        torch.backends.mha.set_fastpath_enabled(False)
        try:
            with _without_gradients():
                yield
        finally:
            torch.backends.mha.set_fastpath_enabled(before)

    @contextlib.contextmanager
    def recording(self) -> Iterator[None]:
        with self.untraced(), torch_internals.as_a_compiler(), _Guard(self), self:
            yield

    def term(self, thing: Any) -> Any:
        """The term of a tensor. Anything else stays as it is."""
        if isinstance(thing, np.ndarray):
            raise errors.mixed("the program returns a NumPy array")
        if not isinstance(thing, Tensor):
            return thing
        if self._is_constant(thing):
            return constant(_array(thing))
        storage, view = _storage(thing), _view(thing)
        if storage in self._traced:
            return self._traced[storage].read(view)
        views = self._weights.setdefault(storage, {})
        if view not in views:
            name = self._name(thing)
            views[view] = leaf("parameter", name, _array(thing, name))
        return views[view]

    def varies(self, nest: Any) -> bool:
        """Whether any tensor in `nest` depends on the inputs."""
        traced = [tensor for tensor in _tensors(nest) if _storage(tensor) in self._traced]
        return any(tensor.numel() and self.term(tensor).varies for tensor in traced)

    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs, name = kwargs or {}, op.overloadpacket.__name__
        rule = RULES.get(op.__name__) or RULES.get(name) if op.namespace == "aten" else None
        with errors.translating(str(op)):
            if name in _READS or name in _CHECKS:
                if name in _READS and self.varies(args):
                    raise errors.data_dependent(_READS[name])
                return self._run(op, args, kwargs)
            if name == "lift_fresh":  # torch.tensor() and torch.from_numpy() end here.
                self._bind(args[0], None, [])
                return args[0]
            if rule is None and is_composite(op):
                return self._decompose(op, functools.partial(run_composite, op), args, kwargs)
            if torch.Tag.nondeterministic_seeded in op.tags and rule is None:
                raise Untranslatable(f"it draws random numbers, as dropout does. {_EVAL}")
            if schema(op).is_mutable:
                return self._mutate(op, args, kwargs)
            if rule is None or all(map(self._is_constant, _tensors((args, kwargs)))):
                return self._without_rule(op, args, kwargs)
            try:
                return self._translate(op, rule, args, kwargs)
            except Untranslatable:
                # If the decomposition fails too, the rule's reason is the clearer one.
                with contextlib.suppress(TraceError, Untranslatable):
                    if not is_composite(op):
                        return self._without_rule(op, args, kwargs)
                raise

    def _run(self, op: Any, args: Any, kwargs: Any) -> Any:
        with errors.running(str(op)):
            return op(*args, **kwargs)

    def _translate(self, op: Any, rule: Any, args: Any, kwargs: Any) -> Any:
        positional = [a for a in schema(op).arguments if not a.kwarg_only]
        filled = [*args, *(kwargs.get(a.name, a.default_value) for a in positional[len(args) :])]
        if op.overloadpacket.__name__ in torch_layers.UPDATES_STATISTICS:
            torch_layers.refuse_training(*filled)
        result = self._run(op, args, kwargs)
        tensors, operands = _tensors(result), _tensors((args, kwargs))
        shaped_by_data = torch.Tag.dynamic_output_shape in op.tags and self.varies(operands[1:])
        if not any(tensor.numel() for tensor in tensors) and not shaped_by_data:
            return result
        types = [TensorType(tuple(tensor.shape), _view(tensor).dtype) for tensor in tensors]
        if stray := [dtype for _, dtype in types if dtype not in DTYPES]:
            raise Untranslatable(f"graphs lack the dtype {stray[0]}")
        named = {key: value for key, value in kwargs.items() if key not in _ABOUT_STORAGE}
        out = types[0] if isinstance(result, Tensor) else types
        terms = translate(rule, [out, *mapped(self.term, filled)], mapped(self.term, named), types)
        for type_ in types[len(terms) :]:
            why = errors.unsupported(str(op), "its indices and statistics cannot be used")
            terms.append(Term(*type_, name=str(why), varies=True))
        for tensor, term in zip(tensors, terms, strict=True):
            # Masks and indices that no input affects may decide shapes, so they are kept known.
            fixed = term.kind == "constant" or not (term.varies or term.is_float)
            self._bind(tensor, None if fixed else term, operands)
        return result

    def _without_rule(self, op: Any, args: Any, kwargs: Any) -> Any:
        """Decompose an operator if the inputs affect it. Otherwise its result is a constant."""
        operands, name = _tensors((args, kwargs)), op.overloadpacket.__name__
        shapes_only = op.namespace == "aten" and (name.startswith("new_") or name.endswith("_like"))
        if not shapes_only and (self.varies(operands) or self._reaches_inputs(name, operands)):
            if op.is_view and op.namespace == "aten":  # Its memory says what it shows.
                result = self._run(op, args, kwargs)
                mapped(self.term, result)
                return result
            function = torch_internals.decomposition(op)
            if function is None or self._depth > _MAX_DEPTH:
                shaped = torch.Tag.dynamic_output_shape in op.tags
                raise Untranslatable("the shape of its result depends on the data" * shaped)
            self._run(op, args, kwargs)
            return self._decompose(op, function, args, kwargs)
        result = self._run(op, args, kwargs)
        for tensor in _tensors(result):
            self._bind(tensor.zero_() if "empty" in name else tensor, None, operands)
        return result

    def _reaches_inputs(self, name: str, operands: list[Tensor]) -> bool:
        """`as_strided` can reach from a fixed part of a storage into one that the inputs affect."""
        memory = self._traced.get(_storage(operands[0])) if "as_strided" in name else None
        return memory is not None and memory.varies

    def _decompose(self, op: Any, function: Any, args: Any, kwargs: Any) -> Any:
        self._depth += 1
        try:
            with self, errors.running(str(op)):
                result = function(*args, **kwargs)
        except TraceError as error:
            if self._depth > 1 or isinstance(error, OperandError) or str(op) in error.reason:
                raise
            raise errors.unsupported(str(op), f"within it, {error.reason}") from None
        finally:
            self._depth -= 1
        if result is NotImplemented:
            raise Untranslatable
        return result

    def _mutate(self, op: Any, args: Any, kwargs: Any) -> Any:
        """An in-place or `out=` operator is its pure twin, and then a write."""
        given = dict(zip((a.name for a in schema(op).arguments), args, strict=False)) | kwargs
        written = {
            a.name: given.get(a.name)
            for a in schema(op).arguments
            if a.alias_info and a.alias_info.is_write
        }
        name, targets = op.overloadpacket.__name__, _tensors(written)
        for target in targets:
            if not self._is_constant(target) and _storage(target) not in self._traced:
                raise Untranslatable(
                    f"it changes {self._name(target)} in place, and a graph has no state. {_EVAL}"
                )
        if all(map(self._is_constant, _tensors(given))):
            result = self._run(op, args, kwargs)
            for target in targets:
                if name == "resize_" or schema(op).arguments[-1].is_out:  # It may have grown.
                    self._grown(target)
            return result
        if name == "copy_":
            return self._write(op, *args[:2])
        pure = getattr(torch.ops.aten, name.strip("_").removesuffix("_impl"), None)
        if pure is None or len(targets) != 1 or name.startswith(("resize", "set")):
            raise Untranslatable
        rest = {key: value for key, value in kwargs.items() if key not in written}
        result = self._decompose(op, pure, args[:4] if "index_put" in name else args, rest)
        if torch.Tag.inplace_view in op.tags:
            return self._run(op, args, kwargs)
        if not torch.can_cast(result.dtype, targets[0].dtype):
            self._run(op, args, kwargs)
        if not targets[0].numel():
            self._grown(targets[0].resize_(result.shape))
        return self._write(op, targets[0], result)

    def _write(self, op: Any, target: Tensor, source: Tensor) -> Tensor:
        new, storage, view = self.term(source), _storage(target), _view(target)
        if target.numel() and (whole := self._constants.pop(storage, None)):
            before = target.as_strided(whole.shape, whole.strides, whole.offset)
            self._traced[storage] = Memory(whole, constant(_array(before)))
        with errors.running(str(op)):
            target.copy_(source)
        if target.numel():
            new = new if isinstance(new, Term) else constant(new)
            self._traced[storage].write(view, broadcast_to(cast(new, view.dtype), view.shape))
        return target

    def _grown(self, tensor: Tensor) -> None:
        storage = _storage(tensor)
        if tensor.numel() * tensor.element_size() == storage.nbytes():
            self._constants[storage] = _view(tensor)

    def _bind(self, tensor: Tensor, term: Term | None, operands: list[Tensor]) -> None:
        """Note what a result holds: `term`, or for None its own data."""
        storage, view = _storage(tensor), _view(tensor)
        if not tensor.numel() or storage in self._constants:
            return
        if storage in self._traced:
            self._traced[storage].views.setdefault(view, term or constant(_array(tensor)))
        elif storage in self._weights or any(storage is _storage(x) for x in operands):
            views = self._weights.setdefault(storage, {})
            views.setdefault(view, term or constant(_array(tensor)))
        elif term is None:
            self._constants[storage] = view
        else:
            self._traced[storage] = Memory(view, term)

    def _is_constant(self, tensor: Tensor) -> bool:
        return _storage(tensor) in self._constants or not tensor.numel()

    def _name(self, tensor: Tensor) -> str:
        return self._names.get((id(_storage(tensor)), _view(tensor)), "weight")


def _members(thing: Any) -> list[tuple[str, Any]] | None:
    if not isinstance(thing, torch.nn.Module):
        return None
    public = ((key, item) for key, item in vars(thing).items() if isinstance(item, Tensor))
    return list(itertools.chain(thing.named_parameters(), thing.named_buffers(), public))


class _Guard(TorchFunctionMode):
    """Refuses the ways to read a tensor that go round the dispatcher."""

    def __init__(self, tracer: TorchTracer) -> None:
        self._tracer = tracer

    def __torch_function__(
        self, function: Any, types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        name, kwargs = getattr(function, "__name__", ""), kwargs or {}
        if name in _TO_NUMPY and self._varies(args[0]):
            raise errors.mixed(f"{_TO_NUMPY[name]} reads a tensor that depends on the inputs")
        if name in _TO_PYTHON and self._varies(args[0]):
            raise errors.data_dependent(_TO_PYTHON[name])
        if name in _FROM_LISTS:
            lists = [arg for arg in (*args, *kwargs.values()) if isinstance(arg, list | tuple)]
            if self._varies(lists):
                raise errors.data_dependent(f"{name}() of a list of tensors", "Use torch.stack.")
        if "as_strided" in name and self._tracer.moved_an_example and self._varies(args):
            why = "an example is a view, and a graph's inputs are not. Pass a contiguous copy"
            raise errors.unsupported(name, why)
        if name == "tensor_split" and self._varies((args[1:], kwargs)):
            raise errors.data_dependent(name)
        return function(*args, **kwargs)

    def _varies(self, nest: Any) -> bool:
        with torch_internals.without_modes():
            return self._tracer.varies(nest)
