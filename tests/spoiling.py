"""Right outputs and wrong ones, with NumPy as the compiler, for measuring the oracle's power."""

import numpy as np

from relay_gym.graph.reference import evaluate_exactly


def rounded_at_every_step(graph, arguments):
    """What a correct compiler might give."""

    def after(node, operands, results):
        pairs = zip(results, node.outputs, strict=True)
        return [r.astype(value.dtype).astype(r.dtype) for r, value in pairs]

    with np.errstate(all="ignore"):
        outputs = evaluate_exactly(graph, arguments, after)
        return [r.astype(v.dtype) for r, v in zip(outputs, graph.outputs, strict=True)]


SPOILERS = {
    "zeroed": np.zeros_like,
    "negated": lambda x: np.asarray(~x if x.dtype == bool else -x),
    "shuffled": lambda x: np.random.default_rng(0).permutation(x.ravel()).reshape(x.shape),
}


def spoilt(outputs):
    """Each way of spoiling one output, as (the way, its position, all outputs).

    What leaves an output nearly as it was, such as negating zeros, is left out.
    """
    for index, right in enumerate(outputs):
        for way, spoil in SPOILERS.items():
            if _far_apart(wrong := spoil(right), right):
                yield way, index, [*outputs[:index], wrong, *outputs[index + 1 :]]


def _far_apart(wrong, right):
    wrong, right = wrong.astype(float), right.astype(float)
    size = np.max(np.abs(right), where=np.isfinite(right), initial=0)
    return not np.allclose(wrong, right, 0, max(size / 4, 1e-6), equal_nan=True)
