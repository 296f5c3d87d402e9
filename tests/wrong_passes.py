"""Passes with deliberate faults."""

import contextlib

from relay_gym.compilers.backends.relax import BACKEND, register_pass


def subtract_backwards(module):
    from tvm import relax

    @relax.expr_functor.mutator
    class Swap(relax.PyExprMutator):
        def visit_call_(self, call):
            call = super().visit_call_(call)
            is_subtract = getattr(call.op, "name", "") == "relax.subtract"
            return relax.op.subtract(call.args[1], call.args[0]) if is_subtract else call

    module = module.clone()
    module["main"] = Swap().visit_expr(module["main"])
    return module


def abort(module):
    import os

    os.abort()


def hang(module):
    import time

    time.sleep(600)


def decline(module):
    raise NotImplementedError("only float32 is supported")


def be_killed(module):
    import os

    os.kill(os.getpid(), 9)


PASSES = {
    "SubtractBackwards": subtract_backwards,
    "Abort": abort,
    "Hang": hang,
    "Decline": decline,
    "Die": be_killed,
}


@contextlib.contextmanager
def wrong_passes(**others):
    """Registers the passes for a while, so that no campaign draws them."""
    for name, transform in (others or PASSES).items():
        register_pass(name, transform)
    try:
        yield
    finally:
        for name in others or PASSES:
            del BACKEND.user_passes[name]
