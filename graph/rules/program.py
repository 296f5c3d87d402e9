"""A program under rewriting. A move takes time in proportion to what it changes."""

from __future__ import annotations

from collections.abc import Iterable, Iterator

from relay_gym.graph.ir import Value
from relay_gym.graph.rules.costs import CALL
from relay_gym.graph.rules.moving import collapsed
from relay_gym.graph.rules.patterns import Move, Table
from relay_gym.graph.rules.terms import COMMUTATIVE, Op, Term

OUTPUT = -1
"""Among a node's users: the program's caller."""

_NAME = Op("")
_Key = tuple[object, ...]


class Program:
    """Nodes by id, of which no two are equal and none is unused.

    A node is a term whose operands are the `names` of other nodes. A move redefines its node and
    keeps the id, so the users stay as they are. The same moves always give the same ids.
    """

    def __init__(self, table: Table, arguments: Iterable[Value] = ()) -> None:
        self.table = table
        self.arguments = tuple(arguments)
        """The inputs and parameters, used or not."""
        self.nodes: dict[int, Term] = {}
        self.names: dict[int, Term] = {}
        self.users: dict[int, tuple[int, ...]] = {}
        self.outputs: tuple[Term, ...] = ()
        self.cost = CALL
        self._index: dict[_Key, Term] = {}
        self._moves: dict[int, list[Move]] = {}
        self._count = 0
        self._changed: dict[int, None] = {}
        self._loose: list[int] = []  # the nodes that have gained or lost a user

    def copy(self) -> Program:
        twin = object.__new__(Program)
        vars(twin).update(vars(self))
        twin.nodes, twin.names, twin.users = self.nodes.copy(), self.names.copy(), self.users.copy()
        twin._index, twin._moves = self._index.copy(), self._moves.copy()
        twin._changed, twin._loose = {}, []
        return twin

    def add(self, term: Term) -> Term:
        """The name of the node that computes a term, which is made if there is none."""
        if term.id >= 0:
            return term
        node = term.over(tuple([self.add(each) for each in term.src]))
        if (name := self._index.get(key := _key(node.op, node.src))) is None:
            id_, self._count = self._count, self._count + 1
            name = Term(_NAME, (), node.type, node.fixed, 0, node.data, id_)
            self.names[id_], self.users[id_], self._index[key] = name, (), name
            self._link(id_, node)
        return name

    def finish(self, outputs: Iterable[Term]) -> Program:
        """Set the outputs, and drop what they do not need."""
        self.outputs = tuple(map(self.add, outputs))
        for name in self.outputs:
            self.users[name.id] += (OUTPUT,)
        self._loose += self.nodes
        self._settle()
        return self

    def operations(self) -> list[int]:
        """The nodes that each run computes."""
        return [id_ for id_, node in self.nodes.items() if node.cost]

    def in_order(self) -> Iterator[int]:
        """Every node, after its operands."""
        seen, stack = set(), [(name.id, False) for name in reversed(self.outputs)]
        while stack:
            id_, ready = stack.pop()
            if ready:
                yield id_
            elif id_ not in seen:
                seen.add(id_)
                stack += [(id_, True), *((each.id, False) for each in self.nodes[id_].src[::-1])]

    def moves(self, id_: int) -> list[Move]:
        """What applies at a node. Nothing does at one that depends on weights alone."""
        if (moves := self._moves.get(id_)) is None:
            node, moves = self.nodes.get(id_), []
            if node and node.cost and node.op.closed is None:
                moves = self.table.moves(self.names[id_], self.nodes, self.users[node.src[0].id])
                self._moves[id_] = moves
        return moves

    def all_moves(self) -> list[Move]:
        return [move for id_ in self.nodes for move in self.moves(id_)]

    def tidy(self, term: Term) -> Term:
        """The term, in which each new view of a view has become one."""
        if not term.src:
            return term
        src = tuple([self.tidy(each) for each in term.src])
        term = term if src == term.src else term.over(src)
        if len(src) > 1:
            return term
        shorter = collapsed(term, self.nodes[src[0].id] if src[0].id >= 0 else src[0])
        return self.tidy(shorter) if shorter and shorter.fixed == term.fixed else term

    def find(self, term: Term) -> Term | None:
        """The name of the node that computes a term, if there is one."""
        return self._price(term, [])[0]

    def gain(self, move: Move) -> int:
        """The least that a move takes off the cost. It may also make two later nodes equal."""
        kept: list[Term] = []
        node, users = self.nodes[move.node], self.users
        gain = node.cost - self._price(self.tidy(move.term), kept)[1]
        if move.sibling:
            gain += self.nodes[move.sibling[0]].cost - move.sibling[1].cost
        if self.names[move.node] in kept:
            return 0
        for name in set(node.src):
            if name not in kept and len(users[name.id]) == node.src.count(name):
                gain += self.nodes[name.id].cost
        return gain

    def apply(self, move: Move) -> list[int]:
        """Make a move. Returns the nodes, living or not, whose moves or gains it has changed."""
        changes = [(move.node, move.term), *([move.sibling] if move.sibling else [])]
        made = []
        for id_, term in changes:
            self._unindex(id_)
            term = self.tidy(term)
            made.append((id_, term if term.id >= 0 else term.over(tuple(map(self.add, term.src)))))
        merged: dict[int, Term] = {}
        for id_, term in made:
            self._define(id_, term, merged)
        done = 0
        while done < len(merged):
            self._redirect(list(merged)[done], merged)
            done += 1
        return self._settle()

    def _price(self, term: Term, kept: list[Term]) -> tuple[Term | None, int]:
        """A term's node if it has one, and else what its new nodes would cost."""
        name: Term | None = term
        cost = 0
        if term.id < 0:
            src = []
            for each in term.src:
                name, more = self._price(each, kept)
                cost += more
                if name:
                    src.append(name)
            name = self._index.get(_key(term.op, src)) if len(src) == len(term.src) else None
        if name is None:
            return None, cost + term.cost
        kept.append(name)
        return name, 0

    def _define(self, id_: int, term: Term, merged: dict[int, Term]) -> None:
        """Give a node a new meaning. If another has that already, note it in `merged`."""
        self._unindex(id_)
        if twin := (term if term.id >= 0 else self._index.get(_key(term.op, term.src))):
            merged[id_] = twin
            return
        self._unlink(id_)
        self._link(id_, term)
        self._index[_key(term.op, term.src)] = self.names[id_]

    def _redirect(self, id_: int, merged: dict[int, Term]) -> None:
        """Let the users of a merged node use its twin."""

        def current(name: Term) -> Term:
            while name.id in merged:
                name = merged[name.id]
            return name

        old = self.names[id_]
        for user in dict.fromkeys(self.users[id_]):
            if user == OUTPUT:
                self.users[current(old).id] += (OUTPUT,) * self.outputs.count(old)
                self.users[id_] = tuple(each for each in self.users[id_] if each != OUTPUT)
                self.outputs = tuple(current(old) if n is old else n for n in self.outputs)
            elif user not in merged:
                node = self.nodes[user]
                self._define(user, node.over(tuple(map(current, node.src))), merged)
        self._loose += id_, current(old).id

    def _link(self, id_: int, node: Term) -> None:
        self.nodes[id_] = node
        self.cost += node.cost
        for each in node.src:
            self.users[each.id] += (id_,)
        self._note(id_, node)

    def _unlink(self, id_: int) -> None:
        node = self.nodes[id_]
        self.cost -= node.cost
        for each in node.src:
            users = self.users[each.id]
            at = users.index(id_)
            self.users[each.id] = users[:at] + users[at + 1 :]
        self._note(id_, node)

    def _note(self, id_: int, node: Term) -> None:
        self._changed[id_] = None
        self._loose += [each.id for each in node.src]
        if self.outputs and node.op.name in self.table.with_siblings and node.src[1].fixed:
            for user in self.users[node.src[0].id]:
                if user != OUTPUT and self.nodes[user].op == node.op:
                    self._changed[user] = None

    def _unindex(self, id_: int) -> None:
        node = self.nodes[id_]
        if self._index.get(key := _key(node.op, node.src)) is self.names[id_]:
            del self._index[key]

    def _settle(self) -> list[int]:
        """Drop the nodes that lost their last user, and forget the moves that are outdated."""
        for id_ in self._loose:  # It grows meanwhile.
            if id_ in self.nodes and not self.users[id_]:
                self._unindex(id_)
                self._unlink(id_)
                del self.nodes[id_], self.names[id_], self.users[id_]
        changed, users = self._changed, self.users
        for _ in range(self.table.depth - 1):
            changed.update({user: None for id_ in changed for user in users.get(id_, ())})
        for id_ in changed:
            self._moves.pop(id_, None)
        for id_ in self._loose:
            if id_ in users and self.nodes[id_].cost:
                changed[id_] = None
                if len(users[id_]) <= 2:  # Only a last user gains by dropping it.
                    changed.update(dict.fromkeys(users[id_]))
        changed.pop(OUTPUT, None)
        self._changed, self._loose = {}, []
        return list(changed)


def _key(op: Op, src: tuple[Term, ...] | list[Term]) -> _Key:
    ids = [each.id for each in src]
    return (op, *(sorted(ids) if op.name in COMMUTATIVE and op.closed is None else ids))
