"""Split Relay text into tokens, one at a time, and say where in the text an error lies."""

from __future__ import annotations

import json
import re
from collections.abc import Iterator
from typing import Any, NamedTuple

from relay_gym.core.errors import Error, FormatError


class UnsupportedConstruct(FormatError):
    """Relay text that a static graph of the known operators cannot hold."""


# TVM prints names as its importers made them: %input.1, %aten::linear_0.bias, %dense/kernel:0.
# A possessive group must be atomic too, `(?>...)*+`: before 3.11.5, Python keeps the characters
# that the last, failed repetition of `(?:...)*+` has read.
_TOKEN = re.compile(
    r"""[\s\ufeff\u200b\x1a]*+(?:
      (?P<variable> %\w(?>\w|::|:(?=\d)|[./-](?=\w))*+ )
    | (?P<number> (?:\d++(?:\.\d*+)?(?:[eE][-+]?\d++)?(?:[fi]\d*+)? | (?:inf|nan)f\d*+)(?!\w) )
    | (?P<ignored> //[^\n]*+ | ```\w*+ | \#\[version[^\]\n]{0,40}\] | v0\.0\.\d\b )
    | (?P<word> \w[\w.]*+ )
    | (?P<comment> /\* )
    | (?P<field> \.\d++ )
    | (?P<function> @[\w.]++ )
    | (?P<string> "(?>[^"\\\n]|\\.)*+"? )
    | (?P<metadata> \#\[metadata\]\s*+ )
    | (?P<symbol> -> | [=!<>:]= | \S )
    | (?P<end> \Z )
    )""",
    re.VERBOSE,
)
_COMMENT_EDGE = re.compile(r"/\*|\*/")


class Source(NamedTuple):
    """A text, and the name of its file if it has one."""

    text: str
    name: str = ""

    def place(self, at: int) -> str:
        line, column = self.text.count("\n", 0, at) + 1, at - self.text.rfind("\n", 0, at)
        return f"{self.name}{', ' * bool(self.name)}line {line}, column {column}"

    def error(self, at: int, message: str, kind: type[Error] = FormatError) -> Error:
        return kind(f"{self.place(at)}: {message}")


class Token(NamedTuple):
    kind: str
    text: str
    at: int
    comment_before: tuple[int, int] | None
    """Where the first comment between the previous token and this one starts and ends."""


class Scanner:
    """A cursor over the tokens of a stretch of text, which sees two tokens ahead."""

    def __init__(self, source: Source, start: int = 0, end: int | None = None) -> None:
        self.source = source
        self.metadata: Any = None
        """The JSON of the `#[metadata]` section, once the cursor has passed it."""
        self._tokens = self._scan(start, len(source.text) if end is None else end)
        self.token, self.following = next(self._tokens), next(self._tokens)

    def take(self) -> Token:
        taken, self.token, self.following = self.token, self.following, next(self._tokens)
        return taken

    def accept(self, text: str) -> bool:
        """Take the next token if it is `text`."""
        return self.token.text == text and bool(self.take())

    def expect(self, text: str) -> None:
        if not self.accept(text):
            raise self.unexpected(repr(text))

    def expect_kind(self, kind: str, what: str) -> Token:
        if self.token.kind != kind:
            raise self.unexpected(what)
        return self.take()

    def items(self, closer: str) -> Iterator[None]:
        """Yields before each item of a list with commas, and takes its closing bracket."""
        while not self.accept(closer):
            yield
            if not self.accept(",") and self.token.text != closer:
                raise self.unexpected(f"',' or {closer!r}")

    def skip_to(self, *stops: str) -> None:
        """Pass over everything before the first of `stops` that is in no bracket."""
        depth = 0
        while depth or self.token.text not in stops:
            if self.token.kind == "end":
                raise self.unexpected(repr(stops[-1]))
            text = self.take().text
            depth += (text in ("(", "[", "{")) - (text in (")", "]", "}"))

    def unexpected(self, wanted: str) -> Error:
        found = f"{self.token.text!r:.60}" if self.token.text else "the end of the text"
        return self.source.error(self.token.at, f"expected {wanted}, found {found}")

    def _scan(self, at: int, end: int) -> Iterator[Token]:
        comment = None
        while match := _TOKEN.match(self.source.text, at, end):
            kind, at = match.lastgroup or "", match.end()
            if kind == "comment":
                at = self._comment_end(at, end)
                comment = comment or (match.end(), at - 2)
            elif kind == "metadata":
                at = self._read_metadata(match.start(kind), at)
            elif kind != "ignored":
                yield Token(kind, match[kind], match.start(kind), comment)
                comment = None

    def _comment_end(self, start: int, end: int) -> int:
        depth = 1  # Comments nest.
        for edge in _COMMENT_EDGE.finditer(self.source.text, start, end):
            depth += 1 if edge[0] == "/*" else -1
            if not depth:
                return edge.end()
        raise self.source.error(start - 2, "this comment is never closed")

    def _read_metadata(self, mark: int, start: int) -> int:
        try:
            self.metadata, end = json.JSONDecoder().raw_decode(self.source.text, start)
        except (ValueError, RecursionError) as error:
            at, cause = getattr(error, "pos", mark), getattr(error, "msg", error)
            raise self.source.error(at, f"the metadata is not valid JSON: {cause}") from None
        return end
