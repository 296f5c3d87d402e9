"""Seeded mutations of Relay text, from which only `relay_gym.Error` may come out.

They run in a process of their own, under limits on memory and time. For a longer run:
`python tests/graph/test_relay_text_fuzz.py SEED COUNT`.
"""

import collections
import itertools
import json
import random
import re
import resource
import signal
import subprocess
import sys
import warnings

import pytest

import relay_gym
from relay_gym.graph.generators import generate
from relay_gym.graph.operators import OPERATORS

MEGABYTES, SECONDS_EACH = 1024, 20

BY_HAND = """
def @f(%a: (int32, Tensor[(4), float32]), Primitive=1) -> Tensor[(4), float32] { %a.1 * 2f }
def @main(%x.1: Tensor[(4), float32] /* parameter name="x" */) {
  let %c: Tensor[(4), float32] = meta[relay.Constant][0] /* ty=Tensor[(4), float32] */;
  %0 = fn (%p) { split(%p, indices_or_sections=meta[runtime.BoxInt][0], axis=0) /* ty=(
    Tensor[(2), float32], Tensor[(2), float32]) */ };
  %1 = split(%c, indices_or_sections=meta[runtime.BoxInt][1], axis=-1);
  (concatenate(%0(@f((1, %x.1)))), %1.3, True)
}
"""
NUMBERS = ["0", "1", "-1", "2", "-4", "33", "4096", "2147483648", "9223372036854775807", "9" * 5000]
VALUES = [*NUMBERS, "None", "True", "[]", "[[]]", "[0]", "1e308f64", "-inff", "nanf", "0.5f", '""']
VALUES += ['"NNHW"', '"NCHW4c"', '"NC"', '"int8"', "meta[runtime.BoxInt][0]", "null", "{}"]
PIECES = [*VALUES, *'()[]{},;=.%@?"\0²', "let", "fn", "/*", "*/", "#[metadata]", "free_var", "%0"]


def mutate(text, rng):
    tokens = re.findall(r'"[^"]*"|[%\w.]+|\s+|.', text)
    for _ in range(rng.randint(1, 3)):
        at = rng.randrange(len(tokens))
        digits = [i for i, token in enumerate(tokens) if token.isdigit()] or [at]
        values = [i for i, token in enumerate(tokens) if i and tokens[i - 1] == "="] or [at]
        calls = [i for i, token in enumerate(tokens) if token in OPERATORS] or [at]
        where, options = rng.choice(
            [
                ([at], [*PIECES, "", rng.choice(tokens), tokens[at] * 200]),
                (digits, NUMBERS),
                (values, VALUES),
                (calls, list(OPERATORS)),
            ]
        )
        tokens[rng.choice(where)] = rng.choice(options)
    return "".join(tokens)


def fuzz(seed, count):
    """How often each kind of outcome came."""
    rng, outcomes = random.Random(seed), collections.Counter()
    samples = itertools.islice(generate(max_ops=1, seed=seed), 300)
    texts = [BY_HAND] * 60 + [relay_gym.to_relay(sample.graph) for sample in samples]
    for _ in range(count):
        text = mutate(rng.choice(texts), rng)
        signal.alarm(SECONDS_EACH)
        try:
            graph = relay_gym.parse(text)
        except relay_gym.Error as error:
            outcomes[type(error).__name__] += 1
        except BaseException as error:
            error.add_note(text[:3000])
            raise
        else:
            assert relay_gym.parse(relay_gym.to_relay(graph)) == graph, text
            outcomes["read"] += 1
    return outcomes


@pytest.mark.slow
def test_only_our_errors_come_out():
    result = subprocess.run([sys.executable, __file__, "0", "5000"], capture_output=True, text=True)
    assert result.returncode == 0, result.stderr
    outcomes = json.loads(result.stdout)
    assert outcomes.keys() >= {"read", "FormatError", "UnsupportedConstruct", "TypeCheckError"}


if __name__ == "__main__":
    warnings.simplefilter("ignore")
    signal.signal(signal.SIGALRM, signal.default_int_handler)
    if sys.platform == "linux":
        resource.setrlimit(resource.RLIMIT_DATA, (MEGABYTES << 20,) * 2)
    print(json.dumps(fuzz(*map(int, sys.argv[1:]))))
