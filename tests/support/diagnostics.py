"""Assertions on what a diagnostic points at. Rewording it must not break them.

A diagnostic is a reason, the user's lines and a hint, as `unspool.errors.describe` lays them out.
Each part is searched alone, or a word on the user's line could stand in for one of the reason.
"""

import re

import pytest

from unspool import CompileError


class Diagnostic:
    def __init__(self, error):
        text, _, self.hint = str(error).partition("\nhint: ")
        self.reason = text.partition("\n")[0]
        self.lines = re.findall(r'^  File ".*", line \d+, in .*\n    (.*)', text, re.MULTILINE)

    def assert_shows(self, *terms, at=(), hint=None):
        """The reason has the `terms`, the quoted lines have `at`, and the hint has `hint`.

        Give names, types, numbers and code, in the order in which they are shown.
        `hint=()` asks only that there is a hint.
        """
        assert _has(self.reason, terms), f"{terms} are not in {self.reason!r}"
        assert _has("\n".join(self.lines), at), f"{at!r} is not in {self.lines}"
        if hint is not None:
            assert self.hint and _has(self.hint, hint), f"{hint!r} is not in {self.hint!r}"


class Refusal:
    """Like `pytest.raises`, with the arguments of `assert_shows`. A CompileError needs a hint."""

    def __init__(self, kind, *terms, at=(), hint=None):
        self.kind, self.terms, self.at, self.hint = kind, terms, at, hint

    def __enter__(self):
        self._raises = pytest.raises(self.kind)
        return self._raises.__enter__()

    def __exit__(self, kind, error, traceback):
        is_expected = self._raises.__exit__(kind, error, traceback)
        if is_expected:
            hint = self.hint or () if isinstance(error, CompileError) else self.hint
            Diagnostic(error).assert_shows(*self.terms, at=self.at, hint=hint)
        return is_expected


def code_in(text):
    """What it quotes between backticks."""
    return re.findall(r"`(.*?)`", text)


def as_in_python(function, *args, at=()):
    """The refusal that CPython makes of this call, in the same words."""
    try:
        function(*args)
    except Exception as error:
        return Refusal(type(error), str(error), at=at)
    pytest.fail("CPython raises nothing")


def _has(text, terms):
    terms = [terms] if isinstance(terms, str) else terms
    return re.search(".*".join(map(_whole, terms)), text, re.DOTALL) is not None


def _whole(term):
    """A pattern by which 1 is not found in 12, -1, 1.5 or x1."""
    text = str(term)
    before = r"(?<![\w-])(?<!\d[.,])" if text[0].isalnum() else ""
    after = r"(?!\w|[.,]\d)" if text[-1].isalnum() else ""
    return before + re.escape(text) + after
