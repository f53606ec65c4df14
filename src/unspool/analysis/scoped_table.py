"""A scoped symbol table, for a walk through nested blocks."""

from __future__ import annotations

from typing import Generic, TypeVar

_Key = TypeVar("_Key")
_Entry = TypeVar("_Entry")


class Scoped(Generic[_Key, _Entry]):
    """A mapping that forgets, at the end of a `with`, what was put in during it."""

    def __init__(self) -> None:
        self._entries: dict[_Key, _Entry] = {}
        self._replaced: list[list[tuple[_Key, _Entry | None]]] = [[]]
        self.get = self._entries.get

    def __setitem__(self, key: _Key, entry: _Entry) -> None:
        self._replaced[-1].append((key, self._entries.get(key)))
        self._entries[key] = entry

    def __enter__(self) -> None:
        self._replaced.append([])

    def __exit__(self, *_: object) -> None:
        for key, entry in reversed(self._replaced.pop()):
            if entry is None:
                del self._entries[key]
            else:
                self._entries[key] = entry
