"""The NumPy back end: arrays that record what NumPy does to them."""

from __future__ import annotations

import contextlib
import functools
import operator
import sys
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, NoReturn

import numpy as np
from numpy.lib.mixins import NDArrayOperatorsMixin

from relay_gym.graph.ir import DTYPES, Array, TensorType
from relay_gym.graph.tracing import errors
from relay_gym.graph.tracing.errors import TraceError, Untranslatable
from relay_gym.graph.tracing.memory import Inputs, Memory, View
from relay_gym.graph.tracing.nesting import closed_over, leaves, mapped
from relay_gym.graph.tracing.numpy_rules import RULES
from relay_gym.graph.tracing.rules import Rule, translate
from relay_gym.graph.tracing.terms import Term, constant, leaf

_ABOUT_TYPES = {"shape", "ndim", "size", "result_type", "iscomplexobj", "isrealobj"}
_SHAPED_BY_DATA = {"where", "repeat", "delete", "getitem", "split", "array_split"}
_PLAIN_TARGET = "To fill an array, make it with np.zeros_like(traced, shape=...), or use np.stack."


def is_torch(thing: object, kind: str = "Tensor") -> bool:
    """Whether `thing` is a `torch.Tensor`, or another class of torch's. It imports nothing."""
    torch = sys.modules.get("torch")
    return torch is not None and isinstance(thing, operator.attrgetter(kind)(torch))


def _view(array: Array) -> View:
    strides = tuple(stride // array.itemsize for stride in array.strides)
    return View(array.shape, strides, array.ctypes.data // array.itemsize, array.dtype.name)


def _refuse_subclass(array: Any) -> None:
    """Their operators mean something else."""
    if isinstance(array, np.ma.MaskedArray | np.matrix):
        raise TraceError(f"a {type(array).__name__} cannot be traced: use plain arrays")


class NumpyTracer:
    """One trace. It knows the names of the arrays that the function closes over."""

    def __init__(self, function: Callable[..., Any]) -> None:
        found = closed_over(function, np.ndarray).items()
        self._names = {key: item for key, item in found if type(item[1]) is not TracedArray}
        self._weights: dict[View, Term] = {}
        self.inputs = Inputs([(name, _view(x)) for name, x in self._names.values() if x.nbytes])

    def input(self, name: str, example: Any) -> Any:
        if not isinstance(example, np.ndarray | np.generic):
            return example
        _refuse_subclass(example)
        array = np.asarray(example)
        traced = TracedArray(self, self.copy(example), leaf("input", name, array))
        traced._memory = self.inputs.add(name, array, _view(array), traced._view)
        return traced

    @staticmethod
    def copy(example: Any) -> Any:
        """With the example's strides, since they decide whether `reshape` gives a view."""
        if not isinstance(example, np.ndarray):
            return example
        view = _view(example)._replace(offset=0)
        if not example.size or view.repeats() or any(s % example.itemsize for s in example.strides):
            return np.array(example)
        span = view.span()
        start = np.empty(len(span), example.dtype)[-span.start :]
        twin = np.lib.stride_tricks.as_strided(start, example.shape, example.strides)
        twin[...] = example
        return twin

    @staticmethod
    def array(thing: Any) -> Any:
        """The data of a result of the untraced program. Anything else stays as it is."""
        return _example(thing)

    untraced = staticmethod(contextlib.nullcontext)

    @contextlib.contextmanager
    def recording(self) -> Iterator[None]:
        try:
            yield
        except (TypeError, ValueError) as error:
            if isinstance(error.__cause__, TraceError):  # NumPy hides it when it fills an array.
                raise error.__cause__ from None
            if "expected np.ndarray (got TracedArray)" in str(error):
                raise errors.mixed("torch.from_numpy was given a traced NumPy array") from error
            raise

    def term(self, thing: Any) -> Any:
        """The term of an array. Anything else stays as it is."""
        if is_torch(thing):
            raise errors.mixed("a torch.Tensor met a traced NumPy array")
        if isinstance(thing, TracedArray):
            term = thing._memory.read(thing._view)
            if thing._tracer is not self and term.varies:
                raise TraceError("the program kept a value from an earlier trace, and uses it now")
            return term
        if not isinstance(thing, np.ndarray):
            return thing
        _refuse_subclass(thing)
        if id(thing) not in self._names:
            base = thing.base
            if id(base) in self._names and isinstance(base, np.ndarray) and thing.size:
                with contextlib.suppress(Untranslatable):  # Such as `weight.T`.
                    return Memory(_view(base), self.term(base)).read(_view(thing))
            if thing.dtype.kind != "f" or thing.size <= 1:
                return constant(thing)
        weight = self._weights.get(_view(thing))
        if weight is None or not np.array_equal(np.asarray(weight.data), thing, equal_nan=True):
            name = self._names[id(thing)][0] if id(thing) in self._names else "weight"
            weight = self._weights[_view(thing)] = leaf("parameter", name, np.array(thing))
        return weight

    def record(
        self,
        name: str,
        function: Callable[..., Any],
        args: Sequence[Any],
        kwargs: Mapping[str, Any],
        rule: Rule | None = None,
    ) -> Any:
        """Run a function on the examples, and give traced arrays for its results."""
        rule = rule or RULES.get(name)
        with errors.translating(name):
            term_args, term_kwargs = mapped(self.term, (args, kwargs))
        terms = [term for term in leaves((term_args, term_kwargs)) if isinstance(term, Term)]
        varies = any(term.varies for term in terms)
        if rule is None and varies:
            raise errors.unsupported(name)
        example_args, example_kwargs = mapped(_example, (args, kwargs))
        with errors.running(name):
            result = function(*example_args, **example_kwargs)
        examples = list(leaves(result))
        if name == "empty_like":
            result.fill(0)
        if result is None:  # It wrote into an operand.
            raise errors.unsupported(name)
        empty = not any(map(np.size, examples)) and not _shaped_by_data(name, terms)
        if rule is None or empty or all(term.kind == "constant" for term in terms):
            made = [constant(example) for example in examples]
        else:
            wanted = [TensorType(np.shape(e), np.asarray(e).dtype.name) for e in examples]
            with errors.translating(name):
                if stray := [dtype for _, dtype in wanted if dtype not in DTYPES]:
                    raise Untranslatable(f"graphs lack the dtype {stray[0]}")
                made = translate(rule, [result, *term_args], term_kwargs, wanted)
        operands = [item for item in leaves((args, kwargs)) if isinstance(item, TracedArray)]
        for operand in operands:
            if result is operand._example and isinstance(result, np.ndarray):
                return operand
        pending = iter(made)
        return mapped(lambda example: TracedArray(self, example, next(pending), operands), result)

    def change(self, name: str, function: Callable[..., Any], target: Any, *args: Any) -> None:
        """Run `function(target, *args)`, which writes into `target`."""
        if not isinstance(target, TracedArray):
            raise TraceError(f"{name} writes a traced value into a plain array. {_PLAIN_TARGET}")

        def on_copy(array: Array, *rest: Any) -> Array:
            function(array := array.copy(), *rest)
            return array

        target._assign(name, self.record(name, on_copy, (target, *args), {}))


def _shaped_by_data(name: str, terms: Sequence[Term]) -> bool:
    """Whether an empty result may be empty only on this example."""
    deciding = terms if name == "where" else terms[1:]
    return name in _SHAPED_BY_DATA and any(term.varies for term in deciding)


def _example(thing: Any) -> Any:
    return thing._example if isinstance(thing, TracedArray) else thing


def _conversion(use: str, convert: Callable[..., Any], *hint: str) -> Any:
    def method(self: TracedArray, *args: Any, **kwargs: Any) -> Any:
        if self._tracer.term(self).varies:
            raise errors.data_dependent(use, *hint)
        return convert(np.array(self._example), *args, **kwargs)

    return method


class TracedArray(NDArrayOperatorsMixin):
    """Stands for an array during a trace. A view shares the memory of the operand that it shows."""

    def __init__(
        self, tracer: NumpyTracer, example: Any, term: Term, operands: Sequence[TracedArray] = ()
    ) -> None:
        self._tracer, self._example, self._view = tracer, example, _view(np.asarray(example))
        shown = (x._memory for x in operands if np.may_share_memory(example, x._example))
        self._memory: Memory = next(shown, None) or Memory(self._view, term)
        self._memory.views[self._view] = term

    def __setattr__(self, name: str, new: Any) -> None:
        if name.startswith("_"):
            return super().__setattr__(name, new)
        if name != "shape":
            raise errors.unsupported(f"ndarray.{name} = ...")
        reshaped = self.reshape(new)
        if self.size and reshaped._memory is not self._memory:
            raise errors.OperandError("`shape = ...` fails on the examples: it would need a copy")
        self._example, self._view = reshaped._example, reshaped._view
        return None

    def __array_ufunc__(self, ufunc: np.ufunc, method: str, *args: Any, **kwargs: Any) -> Any:
        if any(hasattr(arg, "edges") for arg in args):  # A vertex program's value goes first.
            return NotImplemented
        name = ufunc.__name__ + f".{method}" * (method != "__call__")
        if method == "at":
            return self._tracer.change(name, ufunc.at, *args)
        return self._call(name, getattr(ufunc, method), *args, **kwargs)

    def __array_function__(self, function: Any, kinds: Any, args: Any, kwargs: Any) -> Any:
        if any(hasattr(arg, "edges") for arg in leaves(args)):
            return NotImplemented
        if function.__name__ in _ABOUT_TYPES:
            return function(*mapped(_example, args), **kwargs)
        if function.__module__ not in ("numpy", "numpy.linalg", "numpy.lib.stride_tricks") or (
            function.__module__ == "numpy.linalg" and function.__name__ == "diagonal"
        ):
            raise errors.unsupported(f"{function.__module__}.{function.__name__}")
        return self._call(function.__name__, function, *args, **kwargs)

    @classmethod
    def __torch_function__(cls, function: Any, *_: Any, **__: Any) -> NoReturn:
        raise errors.mixed(f"torch's {function.__name__} was given a traced NumPy array")

    def _call(self, name: str, function: Any, /, *args: Any, out: Any = None, **kwargs: Any) -> Any:
        result = self._tracer.record(name, function, args, kwargs)
        if out is None:
            return result
        target, *others = leaves(out)
        if others or not isinstance(target, TracedArray):
            raise TraceError(f"{name} writes a traced value into a plain array. {_PLAIN_TARGET}")
        if isinstance(target._example, np.generic):  # `+=` on a scalar makes a new one.
            return result
        with errors.running(name):
            np.copyto(np.empty_like(target._example), result._example)
        target._assign(name, np.broadcast_to(result, target.shape).astype(target.dtype))
        return target

    def _assign(self, name: str, new: Any) -> None:
        with errors.running(name):
            self._example[...] = new._example
        if self.size:
            with errors.translating(name):
                self._memory.write(self._view, self._tracer.term(new))

    def __getitem__(self, key: Any) -> Any:
        return self._call("getitem", operator.getitem, self, key)

    def __setitem__(self, key: Any, new: Any) -> None:
        self._tracer.change("setitem", operator.setitem, self, key, new)

    def __len__(self) -> int:
        return len(self._example)

    def __iter__(self) -> Iterator[Any]:
        return (self[index] for index in range(len(self)))

    def __getattr__(self, name: str) -> Any:
        """NumPy's methods have the rules of the functions of their names."""
        if name.startswith("_") or not hasattr(np.ndarray, name):
            raise AttributeError(f"a traced NumPy array has no attribute {name!r}")
        if name not in RULES:
            raise errors.unsupported(f"ndarray.{name}")

        def method(array: Array, *args: Any, **kwargs: Any) -> Any:
            return getattr(array, name)(*args, **kwargs)

        return functools.partial(self._call, name, method, self)

    def transpose(self, *axes: Any) -> Any:
        return np.transpose(self, (axes[0] if len(axes) == 1 else axes) or None)

    def sort(self, *args: Any, **kwargs: Any) -> None:
        self[...] = np.sort(self, *args, **kwargs)

    def fill(self, value: Any) -> None:
        self[...] = value

    def __deepcopy__(self, memo: object = None) -> Any:
        return self.copy(order="K")

    def __repr__(self) -> str:
        return f"<traced {TensorType(self.shape, self.dtype.name)}>"

    __class__ = property(lambda self: type(self._example))  # For isinstance and np.isscalar.
    shape, dtype, ndim, size, itemsize, nbytes = (
        property(operator.attrgetter(f"_example.{name}"))
        for name in ("shape", "dtype", "ndim", "size", "itemsize", "nbytes")
    )
    T = property(transpose)
    mT = property(np.matrix_transpose)
    __copy__ = __deepcopy__
    __bool__ = _conversion(errors.BRANCH, bool)
    __int__ = _conversion("int()", int)
    __index__ = _conversion("an index or a size", operator.index)
    __float__ = _conversion("float()", float, _PLAIN_TARGET)
    __array__ = _conversion("np.asarray() or indexing a plain array", np.array, _PLAIN_TARGET)
    item = _conversion(".item()", np.ndarray.item)
    tolist = _conversion(".tolist()", np.ndarray.tolist)
