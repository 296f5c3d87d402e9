"""Whether some elements of a formula count for nothing, so that attention may skip them."""

from __future__ import annotations

from relay_gym.compilers.kernels.stages import HIDDEN, REDUCTIONS, Formula, Mask, Step

_NEUTRAL = {"max": HIDDEN, "sum": 0}


def mask_of(formula: Formula) -> Mask | None:
    """The one load with a value at which the result is 0, and no reduction takes notice.

    Of two, the second might hide all that the first lets through, and then nothing vanishes.
    """
    found = [
        Mask(position, hiding)
        for position, step in enumerate(formula.steps)
        if step.source and step.source.argument >= 0
        for hiding in ((HIDDEN, 0) if step.dtype[0] == "f" else (0, 1))
        if _vanishes(formula, Mask(position, hiding))
    ]
    return found[0] if len(found) == 1 and not formula.steps[found[0].step].operands else None


def _vanishes(formula: Formula, mask: Mask) -> bool:
    known: list[float | None] = []
    for position, step in enumerate(formula.steps):
        operands = [known[i] for i in step.operands]
        if step.op in REDUCTIONS and operands[0] != _NEUTRAL.get(step.op, ""):
            return False
        value = mask.hiding if position == mask.step else _value(step, *operands)
        known.append(None if value is None else max(value, HIDDEN))
    return known[-1] == 0


def _value(
    step: Step, x: float | None = None, y: float | None = None, *z: float | None
) -> float | None:
    """What is certain of a step, where the scores are ordinary numbers."""
    match step.op, x, y:
        case "number", _, _:
            return step.number
        case ("add", _, _) if HIDDEN in (x, y):
            return HIDDEN
        case ("subtract", _, None) if x == HIDDEN:
            return HIDDEN
        case ("exp", _, _) if x == HIDDEN:
            return 0
        case ("multiply", 0, _) | ("multiply", _, 0) | ("divide", 0, _) | ("cast", 0, _):
            return 0
        case "logical_not", 0 | 1, _:
            return not x
        case "where", _, _:
            return (y if y == z[0] else None) if x is None else y if x else z[0]
    return None
