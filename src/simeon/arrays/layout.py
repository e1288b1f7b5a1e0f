"""A model's names, shapes and dtypes, and the check of a reply against them."""

import math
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


def _kind(dtype: np.dtype[Any]) -> str:
    if is_float(dtype):
        return "floats"
    return {"i": "integers", "u": "integers", "b": "booleans"}.get(dtype.kind, f"{dtype!s:.40} values")


class Layout:
    """What every reply must look like.

    A model has three kinds of entry. *Floats* are trained, and only they count in distances.
    *Integers*, with booleans, are voted on. The rest cannot be averaged, and are `carried` over as
    they are: masks that hold an infinity or an extreme value, complex and 8-bit floats, and objects.

    `names`, `shapes` and `dtypes` list the floats and then the integers, each by name, so that nothing
    depends on the order of anyone's keys. They leave out what is carried, which `build` puts back.
    """

    def __init__(self, template: Tensors, carried: Mapping[Hashable, Array] | None = None) -> None:
        """`carried` gives the values of the masks, and of any other entry that is not the template's."""
        self.template = template
        self._signature = names, shapes, dtypes = template.signature
        size = sum(map(math.prod, shapes))
        if size > MAX_VALUES:
            raise ModelError(f"it has {size:,} values; the limit is {MAX_VALUES:,}")
        self.carried: dict[Hashable, Array] = {
            name: array
            for name, array, dtype in zip(names, template.arrays, dtypes, strict=True)
            if not is_float(dtype) and not is_integer(dtype)
        } | dict(carried or {})
        """The entries that are neither trained nor voted on, by name."""
        self._order = sorted(
            (i for i, name in enumerate(names) if name not in self.carried),
            key=lambda i: (not is_float(dtypes[i]), str(names[i])),
        )
        self.names, self.shapes, self.dtypes = ([part[i] for i in self._order] for part in self._signature)
        self.floats = sum(map(is_float, self.dtypes))
        self.dimension = sum(map(math.prod, self.shapes[: self.floats]))
        self.precision = np.dtype(np.float64 if np.dtype(np.float64) in set(self.dtypes) else np.float32)
        if not self.dimension:
            causes = [self.why_carried(name) for name in self.carried]
            raise ModelError("; ".join([*causes[:1], "it has no floating-point values to aggregate"]))
        first = template.arrays[self._order[0]]
        self.device: Any = first.device if template.resident and is_resident(first) else None
        """The GPU on which the round is worked out, if not on the host."""

    @classmethod
    def of(cls, model: Model) -> "Layout":
        """A base model's layout. Its floats are read once, to find the masks among them."""
        layout = cls(Tensors.of(model))
        floats = [layout.template.arrays[i] for i in layout._order[: layout.floats]]
        masks = {name: array for name, array in zip(layout.names, floats, strict=False) if is_mask(array)}
        return layout.carrying(masks)

    @classmethod
    def commonest(cls, models: Iterable[Tensors]) -> "Layout":
        """The layout that most of the models share. The first reply may be the bad one."""
        groups: dict[Hashable, list[Tensors]] = {}
        for model in models:
            groups.setdefault(model.signature, []).append(model)
        alike = list(groups.values())
        if len(alike) > 1:
            # Key order and precision may differ among good replies.
            alike, tied = _commonest(alike, _kind)
            if tied:
                raise ModelError("as many have one layout as another; give the base model to settle it")
            # A minority must not choose a dtype too narrow for the others' values.
            alike, _ = _commonest(
                alike, lambda dtype: dtype if is_integer(dtype) or dtype == np.float16 else None
            )
            alike, _ = _commonest(alike, lambda dtype: dtype)
        group = max(alike, key=len)
        forms = [model.form for model in group]
        return cls(group[forms.index(max(dict.fromkeys(forms), key=forms.count))])

    def carrying(self, values: Mapping[Hashable, Array]) -> "Layout":
        """This layout, with these entries carried over at these values."""
        return Layout(self.template, {**self.carried, **values}) if values else self

    def why_carried(self, name: Hashable) -> str:
        """What keeps a carried entry from being averaged."""
        array = self.carried[name]
        if is_float(dtype_of(array)):
            return value_fault(name, array) or f"{label(name)} is a mask"
        return _describe(name, array)

    def arrange(self, model: Tensors) -> list[Array]:
        """The model's floats and integers in this layout's order, contiguous.

        Raises a ModelError that says what differs. The values of carried entries are not looked at.
        """
        if model.signature == self._signature:
            arrays = list(map(model.arrays.__getitem__, self._order))
        else:
            arrays = self._match(self.entries(model))
        if model.resident or self.device is not None:
            arrays = [placed(array, self.device) for array in arrays]
        if self.device is not None:
            return arrays
        return [a if a.flags.c_contiguous else np.ascontiguousarray(a) for a in arrays]

    def entries(self, model: Tensors) -> dict[Hashable, Array]:
        """All the model's entries under this layout's names; or a ModelError if it has others."""
        names = self.template.names
        found = dict(zip(model.names, model.arrays, strict=True))
        known = set(names)
        if found.keys() == known:
            return found
        if (None in found) != (None in known):
            forms = "a single array", "a collection of tensors"
            raise ModelError(f"it is {forms[None not in found]}, but the model is {forms[None in found]}")
        # Some files hold tied weights under both names, and some under one.
        for name, first in (ties(names, self.template.arrays) | ties(found, found.values())).items():
            own = found.get(name, found.get(first))
            if own is not None and {name, first} & known:
                found |= {name: own, first: found.get(first, own)}
                for spare in {name, first} - known:
                    del found[spare]
        missing = sorted(known.difference(found), key=str)
        extra = [name for name in found if name not in known]
        if missing and extra and is_boxed(found[extra[0]]):  # such as a checkpoint that holds the state dict
            raise ModelError(f"{_some(missing)} missing, and {_describe(extra[0], found[extra[0]])}")
        if missing:
            raise ModelError(f"{_some(missing)} missing")
        if extra:
            raise ModelError(f"{_some(extra)} not in the model")
        return found

    def _match(self, found: Mapping[Hashable, Array]) -> list[Array]:
        for name, own in self.carried.items():
            if not is_boxed(own):
                _check_shape(name, found[name], own.shape)
        expected = zip(self.names, self.shapes, self.dtypes, strict=True)
        return [_conformed(name, found[name], shape, dtype) for name, shape, dtype in expected]

    def fault(self, arrays: Sequence[Array]) -> str:
        """What is wrong with the values of a model that a kernel has flagged."""
        faults = map(value_fault, self.names[: self.floats], arrays)
        return next(filter(None, faults), "its values changed while they were being read")

    def empty(self) -> list[Array]:
        """Room for a model's float tensors."""
        return [self._empty(self.shapes[i], self.dtypes[i]) for i in range(self.floats)]

    def vector(self) -> Array:
        """Room for them end to end."""
        return self._empty((self.dimension,), self.precision)

    def _empty(self, shape: tuple[int, ...], dtype: np.dtype[Any]) -> Array:
        if self.device is None:
            return np.empty(shape, dtype)
        room: Array = to_torch(np.empty(0, dtype)).new_empty(shape, device=self.device)
        return room

    def rows(self, models: Iterable[Sequence[Array]]) -> Rows:
        """The models' float tensors, for the back end of this layout's device."""
        floats = [model[: self.floats] for model in models]
        if self.device is None:
            from simeon.arrays.kernels.cpu import CpuRows  # Numba and torch are both slow to import

            return CpuRows(floats, self.precision)
        from simeon.arrays.kernels.cuda import CudaRows

        return CudaRows(floats, self.precision)

    def flatten(self, model: Mapping[Any, Array], out: Array | None = None) -> Array:
        """A copy of a state dict's trained floats, as one vector."""
        out = self.vector() if out is None else out
        return np.concatenate([np.ravel(model[name]) for name in self.names[: self.floats]], out=out)

    def split(self, vector: Array) -> list[Array]:
        """A flat vector as views shaped like the float tensors."""
        views, start = [], 0
        for shape in self.shapes[: self.floats]:
            views.append(vector[start : (start := start + math.prod(shape))].reshape(shape))
        return views

    def build(self, arrays: Sequence[Array]) -> Model:
        """Tensors in this layout's order, as a model like the template, with copies of what is carried."""
        carried = {name: own if is_boxed(own) else copied(own) for name, own in self.carried.items()}
        return self.template.like(carried | dict(zip(self.names, arrays, strict=True)))


def _commonest(
    groups: list[list[Tensors]], aspect: Callable[[np.dtype[Any]], Hashable]
) -> tuple[list[list[Tensors]], bool]:
    """The groups with the commonest names, shapes and aspect of their dtypes, and whether that was a tie.

    A tie goes to the wider dtypes.
    """
    camps: dict[Hashable, list[list[Tensors]]] = {}
    for group in groups:
        names, shapes, dtypes = group[0].signature
        outline = frozenset(zip(names, shapes, map(aspect, dtypes), strict=True))
        camps.setdefault(outline, []).append(group)
    votes = [sum(map(len, camp)) for camp in camps.values()]
    most = max(votes)
    leaders = [camp for camp, count in zip(camps.values(), votes, strict=True) if count == most]
    widest = max(leaders, key=lambda camp: sum(array.itemsize for array in camp[0][0].arrays))
    return widest, len(leaders) > 1


def _describe(name: Hashable, array: Array) -> str:
    """What an entry holds. For an object, why it is no array."""
    try:
        array = as_array(name, array.item()) if is_boxed(array) else array
    except ModelError as error:
        return str(error)
    return f"{label(name)} holds {_kind(dtype_of(array))}"


def _check_shape(name: Hashable, array: Array, shape: tuple[int, ...]) -> None:
    if is_boxed(array):
        raise ModelError(_describe(name, array))
    if array.shape != shape:
        raise ModelError(f"{label(name)} has shape {tuple(array.shape)}, not {tuple(shape)}")


def _conformed(name: Hashable, array: Array, shape: tuple[int, ...], dtype: np.dtype[Any]) -> Array:
    """A reply's tensor, checked against the model's. Integers take its dtype, and floats keep their own."""
    _check_shape(name, array, shape)
    sent = dtype_of(array)
    if sent == dtype:
        return array
    if _kind(sent) != _kind(dtype):
        raise ModelError(f"{label(name)} holds {_kind(sent)}, not {_kind(dtype)}")
    if math.prod(shape) and (dtype == np.float16 or not is_float(dtype)):
        bounds = np.finfo(dtype) if dtype == np.float16 else np.iinfo(dtype)
        if array.min().item() < int(bounds.min) or array.max().item() > int(bounds.max):
            raise ModelError(f"{label(name)} has values that do not fit in {dtype}")
    return array if is_float(dtype) else as_array(name, array).astype(dtype)


def _some(names: Sequence[Hashable]) -> str:
    return f"{label(names[0])} is" if len(names) == 1 else f"{label(names[0])} and {len(names) - 1} more are"
