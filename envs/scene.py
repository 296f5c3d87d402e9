"""An episode's present step in words, for a person or a language model."""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterable
from typing import NamedTuple

MAX_CHARACTERS = 7_999

_LONGEST_GOAL, _LONGEST_QUESTION, _LONGEST_OPTIONS = 1_500, 600, 4_000


class Option(NamedTuple):
    action: int
    text: str
    """What to say to take it."""
    note: str = ""


class Scene(NamedTuple):
    goal: str
    program: str
    question: str
    options: tuple[Option, ...]
    """Empty once the episode is over."""

    def text(self, preface: str = "") -> str:
        """In ASCII, and within `MAX_CHARACTERS`. What is too long loses its middle."""
        before = [_fit(part, _LONGEST_GOAL) for part in (preface, f"Goal: {self.goal}") if part]
        after = "The episode is over."
        if self.options:
            question = _fit(self.question, _LONGEST_QUESTION)
            after = f"{question} Answer with one of these actions:\n{self._menu()}"
        room = MAX_CHARACTERS - len("\n\n".join([*before, "", after]))
        return "\n\n".join([*before, _fit(f"Program:\n{self.program}", room), after])

    def _menu(self) -> str:
        if not any(option.note for option in self.options):
            return _fit(" | ".join(option.text for option in self.options), _LONGEST_OPTIONS)
        width = max(_LONGEST_OPTIONS // len(self.options) - 1, 40)
        lines = (f"{text}  ({note})" if note else text for _, text, note in self.options)
        return _fit("\n".join(_fit(line, width) for line in lines), _LONGEST_OPTIONS)


def plain(text: str) -> str:
    """An action's text without what does not matter: letter case, spaces and quotes around it."""
    return "".join(text.split()).strip("`'\"").casefold()


def distinct(options: Iterable[Option]) -> tuple[Option, ...]:
    """Options that read the same are told apart by a number."""
    seen: Counter[str] = Counter()
    result = []
    for option in options:
        seen[plain(option.text)] += 1
        count = seen[plain(option.text)]
        result.append(option if count == 1 else option._replace(text=f"{option.text} #{count}"))
    return tuple(result)


def _fit(text: str, room: int) -> str:
    text = "\n".join(line.encode("unicode_escape").decode() for line in text.split("\n"))
    if len(text) <= room:
        return text
    gap = "\n[... left out ...]\n" if "\n" in text else " ... "
    half = (room - len(gap)) // 2
    return text[:half] + gap + text[-half:]
