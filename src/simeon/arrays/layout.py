"""A model's names, shapes and dtypes, and the check of a reply against them."""

import math
from collections import Counter
from collections.abc import Callable, Hashable, Iterable, Mapping, Sequence
from typing import Any

import numpy as np

from simeon.arrays.entries import is_mask, value_fault
from simeon.arrays.kernels.base import Rows
from simeon.arrays.tensors import (
    Tensors,
    as_array,
    copied,
    dtype_of,
    is_boxed,
    is_float,
    is_integer,
    is_resident,
    label,
    placed,
    ties,
    to_torch,
)
from simeon.errors import ModelError
from simeon.limits import MAX_VALUES
from simeon.types import Array, Model


class Layout:
    """What every reply must look like.

    A model has three kinds of entry. *Floats* are trained, and only they count in distances.
    *Integers*, with booleans, are voted on. The rest cannot be averaged, and are *carried* over as
    they are: masks that hold an infinity or an extreme value, complex and 8-bit floats, and objects.

    The layout's order has the floats and then the integers, each by name, so that nothing depends on the
    order of anyone's keys. It leaves out what is carried, which `build` puts back.

    Attributes:
        template: The model that the layout was taken from.
        names: The names of the floats and integers, in the layout's order.
        shapes: Their shapes.
        dtypes: Their dtypes.
        floats: How many of those tensors are floats.
        dimension: How many values the floats have in all.
        precision: The dtype to compute in: float64 if any tensor has it, or else float32.
        carried: The entries that are neither trained nor voted on, by name.
        device: The GPU on which a round is worked out, or None for the host.
    """

    def __init__(self, template: Tensors, carried: Mapping[Hashable, Array] | None = None) -> None:
        """Take a model's layout without reading its values.

        `carried` gives the values of the masks, and of any other carried entry that is not the template's.
        Raises ModelError if the model is too large, or has no floats to aggregate.
        """
        names, shapes, dtypes = template.signature
        size = sum(map(math.prod, shapes))
        if size > MAX_VALUES:
            raise ModelError(f"it has {size:,} values; the limit is {MAX_VALUES:,}")
        self.template = template

        self.carried: dict[Hashable, Array] = {}
        for name, array, dtype in zip(names, template.arrays, dtypes, strict=True):
            if not is_float(dtype) and not is_integer(dtype):
                self.carried[name] = array
        self.carried.update(carried or {})

        # The template's index of each tensor, in the layout's order.
        self._order = [i for i, name in enumerate(names) if name not in self.carried]
        self._order.sort(key=lambda i: (not is_float(dtypes[i]), str(names[i])))
        self.names = [names[i] for i in self._order]
        self.shapes = [shapes[i] for i in self._order]
        self.dtypes = [dtypes[i] for i in self._order]

        self.floats = sum(map(is_float, self.dtypes))
        self.dimension = sum(map(math.prod, self.shapes[: self.floats]))
        if not self.dimension:
            causes = [self.why_carried(name) for name in self.carried]
            raise ModelError("; ".join([*causes[:1], "it has no floating-point values to aggregate"]))
        has_float64 = np.dtype(np.float64) in set(self.dtypes)
        self.precision = np.dtype(np.float64 if has_float64 else np.float32)
        first = template.arrays[self._order[0]]
        self.device: Any = first.device if template.resident and is_resident(first) else None

    @classmethod
    def of(cls, model: Model) -> "Layout":
        """Return a base model's layout. Its floats are read once, to find the masks among them."""
        template = Tensors.of(model)
        layout = cls(template)
        masks = {}
        for index in layout._order[: layout.floats]:
            if is_mask(template.arrays[index]):
                masks[template.names[index]] = template.arrays[index]
        return layout.carrying(masks)

    @classmethod
    def commonest(cls, models: Iterable[Tensors]) -> "Layout":
        """Return the layout that most of the models share, since the first reply may be the bad one.

        Raises ModelError if two layouts that differ in more than precision are equally common.
        """
        by_signature: dict[Hashable, list[Tensors]] = {}
        for model in models:
            by_signature.setdefault(model.signature, []).append(model)
        groups = list(by_signature.values())
        if len(groups) > 1:
            # Key order and precision may differ among good replies.
            groups, is_draw = _commonest_groups(groups, _kind_of)
            if is_draw:
                raise ModelError("as many have one layout as another; give the base model to settle it")
            # A minority must not choose a dtype too narrow for the others' values.
            groups, _ = _commonest_groups(groups, _dtype_if_narrow)
            groups, _ = _commonest_groups(groups, lambda dtype: dtype)
        group = max(groups, key=len)
        forms = [model.form for model in group]
        [(commonest_form, _)] = Counter(forms).most_common(1)
        return cls(group[forms.index(commonest_form)])

    def carrying(self, values: Mapping[Hashable, Array]) -> "Layout":
        """Return this layout with these entries also carried over, at these values."""
        return Layout(self.template, {**self.carried, **values}) if values else self

    def why_carried(self, name: Hashable) -> str:
        """Return, in words, what keeps a carried entry from being averaged."""
        array = self.carried[name]
        if is_float(dtype_of(array)):
            return value_fault(name, array) or f"{label(name)} is a mask"
        return _describe(name, array)

    def arrange(self, model: Tensors) -> list[Array]:
        """Return the model's floats and integers in this layout's order, contiguous and on its device.

        Raises a ModelError that says what differs. The values of carried entries are not looked at.
        """
        if model.signature == self.template.signature:
            arrays = [model.arrays[i] for i in self._order]
        else:
            arrays = self._match(self.entries(model))
        if model.resident or self.device is not None:
            arrays = [placed(array, self.device) for array in arrays]
        if self.device is not None:
            return arrays
        return [array if array.flags.c_contiguous else np.ascontiguousarray(array) for array in arrays]

    def entries(self, model: Tensors) -> dict[Hashable, Array]:
        """Return all the model's entries under this layout's names. Raises ModelError if it has others."""
        entries = dict(zip(model.names, model.arrays, strict=True))
        expected = set(self.template.names)
        if entries.keys() == expected:
            return entries
        if None in entries and None not in expected:
            raise ModelError("it is a single array, but the model is a collection of tensors")
        if None in expected and None not in entries:
            raise ModelError("it is a collection of tensors, but the model is a single array")
        self._rename_ties(entries, expected)
        missing = sorted(expected.difference(entries), key=str)
        extra = [name for name in entries if name not in expected]
        # A checkpoint that holds the state dict looks like this.
        if missing and extra and is_boxed(entries[extra[0]]):
            raise ModelError(f"{_subject(missing)} missing, and {_describe(extra[0], entries[extra[0]])}")
        if missing:
            raise ModelError(f"{_subject(missing)} missing")
        if extra:
            raise ModelError(f"{_subject(extra)} not in the model")
        return entries

    def _rename_ties(self, entries: dict[Hashable, Array], expected: set[Hashable]) -> None:
        """Put each tied tensor under the names that are expected of it, in place.

        Some files hold tied weights under both names, and some under one.
        """
        all_ties = ties(self.template.names, self.template.arrays) | ties(entries, entries.values())
        for name, first_name in all_ties.items():
            pair = {name, first_name}
            array = entries.get(name, entries.get(first_name))
            if array is None or pair.isdisjoint(expected):
                continue
            entries.setdefault(name, array)
            entries.setdefault(first_name, array)
            for unexpected in pair - expected:
                del entries[unexpected]

    def _match(self, entries: Mapping[Hashable, Array]) -> list[Array]:
        """Check the shape and dtype of each entry, and return the floats and integers in order."""
        for name, carried in self.carried.items():
            if not is_boxed(carried):
                _check_shape(name, entries[name], carried.shape)
        expected = zip(self.names, self.shapes, self.dtypes, strict=True)
        return [_conform(name, entries[name], shape, dtype) for name, shape, dtype in expected]

    def fault(self, arrays: Sequence[Array]) -> str:
        """Return what is wrong with the values of an arranged model that a kernel has flagged."""
        for name, array in zip(self.names[: self.floats], arrays, strict=False):
            fault = value_fault(name, array)
            if fault:
                return fault
        return "its values changed while they were being read"

    def empty(self) -> list[Array]:
        """Return uninitialised tensors like a model's floats."""
        return [self._allocate(self.shapes[i], self.dtypes[i]) for i in range(self.floats)]

    def vector(self) -> Array:
        """Return an uninitialised vector with room for a model's floats end to end."""
        return self._allocate((self.dimension,), self.precision)

    def _allocate(self, shape: tuple[int, ...], dtype: np.dtype[Any]) -> Array:
        if self.device is None:
            return np.empty(shape, dtype)
        tensor: Array = to_torch(np.empty(0, dtype)).new_empty(shape, device=self.device)
        return tensor

    def rows(self, models: Iterable[Sequence[Array]]) -> Rows:
        """Return the floats of arranged models as rows, for the kernels of this layout's device."""
        floats = [model[: self.floats] for model in models]
        if self.device is None:
            from simeon.arrays.kernels.cpu import CpuRows  # Numba and torch are both slow to import

            return CpuRows(floats, self.precision)
        from simeon.arrays.kernels.cuda import CudaRows

        return CudaRows(floats, self.precision)

    def flatten(self, model: Mapping[Any, Array], out: Array | None = None) -> Array:
        """Copy a state dict's trained floats into one vector, which is `out` if given, and return that."""
        if out is None:
            out = self.vector()
        return np.concatenate([np.ravel(model[name]) for name in self.names[: self.floats]], out=out)

    def split(self, vector: Array) -> list[Array]:
        """Return views of a flat vector, shaped like the float tensors."""
        views = []
        start = 0
        for shape in self.shapes[: self.floats]:
            stop = start + math.prod(shape)
            views.append(vector[start:stop].reshape(shape))
            start = stop
        return views

    def build(self, arrays: Sequence[Array]) -> Model:
        """Return a model like the template, of arranged tensors and copies of what is carried."""
        entries = {name: array if is_boxed(array) else copied(array) for name, array in self.carried.items()}
        entries.update(zip(self.names, arrays, strict=True))
        return self.template.like(entries)


def _commonest_groups(
    groups: list[list[Tensors]], dtype_key: Callable[[np.dtype[Any]], Hashable]
) -> tuple[list[list[Tensors]], bool]:
    """Return the groups of the commonest layout, and whether another was as common.

    A group is the models of one signature. Groups count as one layout if they have the same names, the same
    shapes and the same `dtype_key` of each dtype. A draw goes to the wider dtypes.
    """
    by_layout: dict[Hashable, list[list[Tensors]]] = {}
    votes: Counter[Hashable] = Counter()
    for group in groups:
        names, shapes, dtypes = group[0].signature
        layout = frozenset(zip(names, shapes, map(dtype_key, dtypes), strict=True))
        by_layout.setdefault(layout, []).append(group)
        votes[layout] += len(group)
    most_votes = max(votes.values())
    leaders = [by_layout[layout] for layout, count in votes.items() if count == most_votes]
    return max(leaders, key=_dtype_bytes), len(leaders) > 1


def _dtype_bytes(groups: list[list[Tensors]]) -> int:
    """Return how wide the dtypes of the groups' first model are in all."""
    return sum(array.itemsize for array in groups[0][0].arrays)


def _kind_of(dtype: np.dtype[Any]) -> str:
    """Return what a message calls values of this dtype. Dtypes of one kind can stand in for each other."""
    if is_float(dtype):
        return "floats"
    if dtype.kind in "iu":
        return "integers"
    if dtype.kind == "b":
        return "booleans"
    return f"{dtype!s:.40} values"


def _dtype_if_narrow(dtype: np.dtype[Any]) -> np.dtype[Any] | None:
    """Return the dtype if a value within the limits may not fit in it, or else None."""
    return dtype if is_integer(dtype) or dtype == np.float16 else None


def _describe(name: Hashable, array: Array) -> str:
    """Return what an entry holds or, for an object, why it is no array."""
    if is_boxed(array):
        try:
            array = as_array(name, array.item())
        except ModelError as error:
            return str(error)
    return f"{label(name)} holds {_kind_of(dtype_of(array))}"


def _check_shape(name: Hashable, array: Array, shape: tuple[int, ...]) -> None:
    if is_boxed(array):
        raise ModelError(_describe(name, array))
    if array.shape != shape:
        raise ModelError(f"{label(name)} has shape {tuple(array.shape)}, not {tuple(shape)}")


def _conform(name: Hashable, array: Array, shape: tuple[int, ...], dtype: np.dtype[Any]) -> Array:
    """Check a reply's tensor against the model's. Integers take the model's dtype, and floats keep theirs."""
    _check_shape(name, array, shape)
    sent_dtype = dtype_of(array)
    if sent_dtype == dtype:
        return array
    if _kind_of(sent_dtype) != _kind_of(dtype):
        raise ModelError(f"{label(name)} holds {_kind_of(sent_dtype)}, not {_kind_of(dtype)}")
    if math.prod(shape) and _dtype_if_narrow(dtype) is not None:
        bounds = np.finfo(dtype) if dtype == np.float16 else np.iinfo(dtype)
        if array.min().item() < int(bounds.min) or array.max().item() > int(bounds.max):
            raise ModelError(f"{label(name)} has values that do not fit in {dtype}")
    return array if is_float(dtype) else as_array(name, array).astype(dtype)


def _subject(names: Sequence[Hashable]) -> str:
    """Return the start of a sentence about these tensors, such as "tensor 'a' and 2 more are"."""
    if len(names) == 1:
        return f"{label(names[0])} is"
    return f"{label(names[0])} and {len(names) - 1} more are"
