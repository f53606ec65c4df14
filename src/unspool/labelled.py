"""The arrays of pandas and xarray, whose labels and missing values compiled code does not see.

Neither library is imported: their objects are known by their attributes. The front end notes each
operation that labels could change, as a `Caveat`, and every call tests its arguments against those.
"""

from __future__ import annotations

import enum
import itertools
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.lib.mixins import NDArrayOperatorsMixin

from unspool.errors import Location, warn
from unspool.structure import Labels

_HINT = "pass `.to_numpy()` of it, and align it or drop its missing values first if that is meant"


def labels_of(value: Any) -> Labels | None:
    if hasattr(type(value), "iloc"):
        return Labels.SERIES if value.ndim == 1 else Labels.FRAME
    return Labels.NAMED_AXES if hasattr(value, "dims") and hasattr(value, "coords") else None


class Table(NDArrayOperatorsMixin):
    """A DataFrame as a struct of its columns, and the gradient of one. To NumPy it is a matrix."""

    def __getitem__(self, key: Any) -> Any:
        return vars(self)[key] if isinstance(key, str) else np.asarray(self)[key]

    def __len__(self) -> int:
        return self.shape[0]

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> np.ndarray:
        return np.asarray(np.column_stack(list(vars(self).values())), dtype)

    def __array_ufunc__(self, ufunc: np.ufunc, method: str, /, *inputs: Any, **kwargs: Any) -> Any:
        if any(isinstance(out, Table) for out in kwargs.get("out", ())):
            return NotImplemented
        operands = (np.asarray(x) if isinstance(x, Table) else x for x in inputs)
        return getattr(ufunc, method)(*operands, **kwargs)

    def __repr__(self) -> str:
        return f"Table({vars(self)})"

    @property
    def shape(self) -> tuple[int, ...]:
        return np.asarray(self).shape


def columns_of(value: Any) -> dict[str, Any] | None:
    """Those of a table, or of a DataFrame that names them. One without numbers is None."""
    if type(value) is Table:
        return vars(value)
    if not hasattr(type(value), "iloc") or value.ndim != 2:
        return None
    names = list(value.columns)
    if not all(isinstance(name, str) for name in names) or len(set(names)) < max(len(names), 1):
        return None
    return {name: column if column.dtype.kind in "biuf" else None for name, column in value.items()}


def as_table(frame: Any) -> Table | None:
    if (columns := columns_of(frame)) is None:
        return None
    table = Table()
    vars(table).update(columns)
    return table


class Hazard(enum.Enum):
    """Why an operation could give another answer on the labelled arrays."""

    MISSING = "has missing values, which this skips in Python but not in compiled code"
    INDEX = "has an index of its own: this looks up a label in Python, but a position here"
    ALIGNMENT = "differ in their labels: Python aligns them here, but compiled code does not"
    SHIFT = "has labels, by which Python aligns the parts here, but compiled code does not"
    ALWAYS = "has labels, with which this means something else in Python than in compiled code"

    def arises(self, arrays: Sequence[Any]) -> bool:
        if self is Hazard.MISSING:
            return any(np.isnan(np.asarray(array)).any() for array in arrays)
        if self is Hazard.INDEX:
            return not all(_is_positional(array.index) for array in arrays if _is_pandas(array))
        if self is Hazard.ALIGNMENT:
            return not all(itertools.starmap(_line_up, itertools.combinations(arrays, 2)))
        return self is Hazard.ALWAYS or any(map(_has_index, arrays))


@dataclass(frozen=True)
class Caveat:
    """An operation on arrays that come from these labelled `leaves` of a call."""

    hazard: Hazard
    leaves: tuple[int, ...]
    location: Location

    def check(self, given: Sequence[Any], names: Sequence[str]) -> None:
        arrays = [given[leaf] for leaf in self.leaves]
        if self.hazard.arises(arrays):
            pairs = zip(self.leaves, arrays, strict=True)
            culprits = [leaf for leaf, array in pairs if self.hazard.arises([array])]
            subject = " and ".join(f"`{names[leaf]}`" for leaf in culprits[:1] or self.leaves)
            warn(f"{subject} {self.hazard.value}", self.location, _HINT)


def _is_pandas(array: Any) -> bool:
    return labels_of(array) is not Labels.NAMED_AXES


def _has_index(array: Any) -> bool:
    return _is_pandas(array) or any(dim in array.coords for dim in array.dims)


def _is_positional(index: Any) -> bool:
    if hasattr(index, "step"):
        return range(index.start, index.stop, index.step) == range(len(index))
    return index.dtype.kind in "iuf" and np.array_equal(index, np.arange(len(index)))


def _line_up(a: Any, b: Any) -> bool:
    """Whether their labels pair the elements as NumPy's broadcasting does."""
    if _is_pandas(a) != _is_pandas(b):
        return True  # Each library takes the other's arrays by position.
    if _is_pandas(a):
        axes = zip(a.axes, b.axes, strict=False)
        return all(mine.equals(theirs) for mine, theirs in axes)
    dims = list(zip(reversed(a.dims), reversed(b.dims), strict=False))
    indexed = (dim for dim, _ in dims if dim in a.coords and dim in b.coords)
    same_axes = all(mine == theirs for mine, theirs in dims)
    return same_axes and all(np.array_equal(a.coords[dim], b.coords[dim]) for dim in indexed)
