"""Equality saturation with egglog, on Rewrite's matrix programs.

It has the rules for sums, scales, products, transposes and concatenations, but none for selections.
Extraction knows each operation's cost, but not that shared work counts once.
"""

from __future__ import annotations

import re

from egglog import bindings

from relay_gym.graph.rules.costs import CALL
from relay_gym.graph.rules.program import Program
from relay_gym.graph.rules.terms import ADD, MATMUL, MULTIPLY, Op, Term, op

ROUNDS, MATCHES, MOST_FACTS = 30, 500, 100_000
"""Sums never saturate. A rule that passes so many matches rests, as in egg's default schedule."""

_JOINS = {"Beside": Op("concatenate", (), (-1,)), "Above": Op("concatenate", (), (-2,))}
_BINARY = {"Add": ADD, "Mul": MULTIPLY, "Mat": MATMUL, **_JOINS}
_FUNCTIONS = {"Relu": op("nn.relu"), "Tanh": op("tanh")}
_NAMES = {each: name for name, each in (_BINARY | _FUNCTIONS).items()}

# Sizes are compared by their difference. An equation would make egglog join all terms of one size.
_RULES = [
    "(Add a b) (Add b a)",
    "(Mul a b) (Mul b a)",
    "(Add (Add a b) c) (Add a (Add b c))",
    "(Mul (Mul a b) c) (Mul a (Mul b c))",
    "(Mul a (Add b c)) (Add (Mul a b) (Mul a c))",
    "(Mat (Mat a b) c) (Mat a (Mat b c))",
    "(Mat a (Add b c)) (Add (Mat a b) (Mat a c)) :when ((= 0 (- (rows b) (rows c))))",
    "(Mat (Add a b) c) (Add (Mat a c) (Mat b c)) :when ((= 0 (- (cols a) (cols b))))",
    "(Mat (Mul a s) b) (Mul (Mat a b) s) :when ((= (cols s) 1))",
    "(Mat a (Mul b s)) (Mul (Mat a b) s) :when ((= (rows s) 1))",
    "(Flip (Mat a b)) (Mat (Flip b) (Flip a))",
    *(f"(Flip ({f} a b)) ({f} (Flip a) (Flip b))" for f in ("Add", "Mul")),
    *(f"(Flip ({f} a)) ({f} (Flip a))" for f in _FUNCTIONS),
    "(Mat (Beside a b) (Above c d)) (Add (Mat a c) (Mat b d)) :when ((= 0 (- (cols a) (rows c)))"
    " (= 0 (- (rows a) (rows b))) (= 0 (- (cols c) (cols d))))",
    "(Mat a (Beside b c)) (Beside (Mat a b) (Mat a c))",
    "(Mat (Above a b) c) (Above (Mat a c) (Mat b c))",
    "(Flip (Above a b)) (Beside (Flip a) (Flip b))",
    "(Flip (Beside a b)) (Above (Flip a) (Flip b))",
    *(f"({f} ({j} a b)) ({j} ({f} a) ({f} b))" for f in _FUNCTIONS for j in _JOINS),
    *(
        f"({f} ({j} a b) s) ({j} ({f} a s) ({f} b s)) :when ((= ({along} s) 1)"
        f" (= 0 (- ({across} a) ({across} b))))"
        for f in ("Add", "Mul")
        for j, along, across in (("Beside", "cols", "rows"), ("Above", "rows", "cols"))
    ),
]
_ONE_WAY = [
    "(Flip (Flip a)) a",
    "(Mat (Flip a) b) (Flip (Mat (Flip b) a))",
    "(Mat a (Flip b)) (Flip (Mat b (Flip a)))",
    "(Mat (Mul a s) b) (Mat a (Mul b (Flip s))) :when ((= (rows s) 1) (= 0 (- (cols a) (rows b))))",
    "(Mat a (Mul b s)) (Mat (Mul a (Flip s)) b) :when ((= (cols s) 1) (= 0 (- (cols a) (rows b))))",
]


def _analysis(term: str, rows: str, cols: str, cost: str) -> str:
    """The shape of an operation, whether it depends on an input, and its cost."""
    names = term.strip("()").split()[1:]
    known = " ".join(f"(= r{x} (rows {x})) (= c{x} (cols {x})) (= l{x} (live {x}))" for x in names)
    live, read = f"(max l{names[0]} l{names[-1]})", "(+ (* ra ca) (* rb cb))"
    cost = cost.format(size=f"(* {rows} {cols})", read=read)
    facts = f"(set (rows e) {rows}) (set (cols e) {cols}) (set (live e) {live})"
    return f"""
        (rule ((= e {term}) {known}) ({facts}) :ruleset shapes)
        (rule ({term} {known}) ((set-cost {term} (+ 1 (* {live} {cost})))) :ruleset costs)"""


_ELEMENTWISE = f"(+ {CALL // 2} (+ (* 4 {{read}}) (* 6 {{size}})))"
_PRODUCT = f"(+ {CALL} (+ (* 8 {{read}}) (* (+ 8 ca) {{size}})))"
_THEORY = "\n".join(
    [
        "(with-dynamic-cost (datatype T (Leaf i64) (Add T T) (Mul T T) (Mat T T)",
        "    (Beside T T) (Above T T) (Flip T) (Relu T) (Tanh T)))",
        "(ruleset shapes) (ruleset costs)",
        *(f"(function {name} (T) i64 :merge (min old new))" for name in ("rows", "cols", "live")),
        *(
            _analysis(f"({f} a b)", "(max ra rb)", "(max ca cb)", _ELEMENTWISE)
            for f in ("Add", "Mul")
        ),
        _analysis("(Mat a b)", "ra", "cb", _PRODUCT),
        _analysis("(Beside a b)", "ra", "(+ ca cb)", f"(+ {CALL} (* 20 {{size}}))"),
        _analysis("(Above a b)", "(+ ra rb)", "ca", f"(+ {CALL} (* 20 {{size}}))"),
        _analysis("(Flip a)", "ca", "ra", f"(+ {CALL // 16} (* 4 {{size}}))"),
        _analysis("(Relu a)", "ra", "ca", f"(+ {CALL // 2} (* 10 {{size}}))"),
        _analysis("(Tanh a)", "ra", "ca", f"(+ {CALL // 2} (* 24 {{size}}))"),
        *(f"(birewrite {rule})" for rule in _RULES),
        *(f"(rewrite {rule})" for rule in _ONE_WAY),
    ]
)


def can_read(program: Program) -> bool:
    nodes = [node for node in program.nodes.values() if node.src]
    return all(node.op in _NAMES or node.op.name in ("transpose", "reshape") for node in nodes)


def saturated(program: Program) -> Program:
    """The program that egglog extracts. It has one output, and matrices at most."""
    egraph, lines = bindings.EGraph(), [_THEORY]

    for id_ in program.in_order():
        node = program.nodes[id_]
        operands, (rows, cols) = " ".join(f"$n{x.id}" for x in node.src), node.ranked(2).dims
        if not node.src:
            lines.append(f"(let $n{id_} (Leaf {id_})) (set (live $n{id_}) {int(not node.fixed)})")
            lines.append(f"(set (rows $n{id_}) {rows}) (set (cols $n{id_}) {cols})")
        elif node.op.name == "reshape" and node.src[0].ranked(2).dims == (rows, cols):
            lines.append(f"(let $n{id_} {operands})")
        else:
            lines.append(f"(let $n{id_} ({_NAMES.get(node.op, 'Flip')} {operands}))")
    shapes = "(saturate (run shapes))"
    scheduler = f"(let-scheduler resting (back-off :match-limit {MATCHES} :ban-length 2))"
    rules = f"(run-with resting :until (<= {MOST_FACTS} (get-size!)))"
    lines.append(f"(run-schedule {scheduler} {shapes} (repeat {ROUNDS} {rules} {shapes}))")
    lines.append(f"(run costs 1) (extract $n{program.outputs[0].id})")
    *_, extracted = egraph.run_program(*egraph.parse_program("\n".join(lines)))
    tokens = iter(re.findall(r"\w+", str(extracted)))

    def term() -> Term:
        if (name := next(tokens)) == "Leaf":
            return program.nodes[int(next(tokens))]
        if name == "Flip":
            return term().mT
        return _BINARY[name](term(), term()) if name in _BINARY else _FUNCTIONS[name](term())

    return Program(program.table, program.arguments).finish([term()])
