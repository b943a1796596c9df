"""What a pass can ask, and how each question splits over tiles."""

from collections.abc import Sequence
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np

from dtensor.blocked.tasks import Kernel
from dtensor.kernels.cells import kept_shape
from dtensor.kernels.dense import Modes
from dtensor.kernels.forms import Form, Tucker
from dtensor.kernels.products import Array, Box, Factors


class Output(NamedTuple):
    """One array of an answer: the sum of the tiles' shares."""

    shape: tuple[int, ...]
    modes: tuple[int | None, ...]
    """The tensor's mode that each axis runs along, if any. A tile adds to its own rows there."""

    @classmethod
    def keeping(cls, shape: Sequence[int], kept: Modes) -> "Output":
        """Sums over all but the kept modes, which broadcast against a tensor of this shape."""
        return cls(
            kept_shape(shape, kept), tuple(m if m in kept else None for m in range(len(shape)))
        )


class Question:
    """A block method, with arguments for the whole tensor that can be cut down to any tile."""

    kernel: Kernel
    factors: Factors = ()
    summed: Modes = ()
    """The modes that no output runs along."""
    whole: Modes = ()
    """The modes that every tile must span."""

    @cached_property
    def _rows(self) -> dict[tuple[int, int, int], Array]:
        return {}

    @property
    def name(self) -> str:
        return (self.kernel if isinstance(self.kernel, str) else self.kernel.__name__).strip("_")

    def arguments(self, box: Box | None) -> tuple[Any, ...]:
        """For the kernel on this tile, or with `None` on the whole tensor."""
        return ()

    def outputs(self, shape: Sequence[int]) -> list[Output]:
        raise NotImplementedError

    def given(self) -> list[Any]:
        """All that it was made from, which tells it from another question of its kind."""
        values = (value for name, value in vars(self).items() if not name.startswith("_"))
        return [value.given() if isinstance(value, Question) else value for value in values]

    def place(self, output: Output, box: Box) -> Box:
        """Where in an output a tile's share goes."""
        return tuple(slice(0, n) if m is None else box[m] for n, m in zip(*output))

    def cut_factors(self, box: Box | None) -> Factors:
        """A tile's rows of each factor. Tiles share these objects, so each is pickled once."""
        if box is None:
            return self.factors
        return [
            None if f is None else self._rows.setdefault((mode, rows.start, rows.stop), f[rows])
            for mode, (f, rows) in enumerate(zip(self.factors, box))
        ]


class _Contraction(Question):
    def __init__(self, factors: Factors, keeps: Sequence[Modes]) -> None:
        self.keeps = keeps
        self.factors = [
            None if all(mode in kept for kept in keeps) else f for mode, f in enumerate(factors)
        ]
        self.summed = tuple(
            mode
            for mode, f in enumerate(factors)
            if f is not None and not any(mode in kept for kept in keeps)
        )


class Projection(_Contraction):
    kernel = "project"

    def __init__(
        self, factors: Factors, keeps: Sequence[Modes], against: Sequence[Array | None]
    ) -> None:
        super().__init__(factors, keeps)
        self.against = against

    def arguments(self, box: Box | None) -> tuple[Any, ...]:
        against = list(self.against)
        for i, (w, kept) in enumerate(zip(against, self.keeps)):
            if w is not None and box is not None:
                along = [f is None and mode not in kept for mode, f in enumerate(self.factors)]
                against[i] = w[tuple(rows if a else slice(None) for a, rows in zip(along, box))]
        return self.cut_factors(box), self.keeps, against

    def outputs(self, shape: Sequence[int]) -> list[Output]:
        outputs = []
        for kept, w in zip(self.keeps, self.against):
            if w is None:
                axes = [
                    (shape[mode], mode) if f is None or mode in kept else (f.shape[1], None)
                    for mode, f in enumerate(self.factors)
                ]
                outputs.append(Output(*zip(*axes)))
            else:
                outputs.append(Output((shape[kept[0]], w.shape[kept[0]]), (kept[0], None)))
        return outputs


class Whole(Question):
    """The values themselves, with NaN in the gaps."""

    kernel = "whole"

    def outputs(self, shape: Sequence[int]) -> list[Output]:
        return [Output(tuple(shape), tuple(range(len(shape))))]


class Mttkrp(_Contraction):
    kernel = "mttkrp"

    def arguments(self, box: Box | None) -> tuple[Any, ...]:
        return self.cut_factors(box), self.keeps

    def outputs(self, shape: Sequence[int]) -> list[Output]:
        rank = next(f.shape[1] for f in self.factors if f is not None)
        return [Output((*(shape[m] for m in kept), rank), (*kept, None)) for kept in self.keeps]


class Gram(Question):
    kernel = "gram"

    def __init__(self, mode: int, basis: Array | None) -> None:
        self.whole, self.basis = (mode,), basis

    def arguments(self, box: Box | None) -> tuple[Any, ...]:
        return self.whole[0], self.basis

    def outputs(self, shape: Sequence[int]) -> list[Output]:
        return [Output((shape[self.whole[0]],) * 2, (None, None))]


class PowerStep(Question):
    kernel = "power_step"

    def __init__(self, mode: int, rows: Array) -> None:
        self.mode, self.rows = mode, rows
        self.whole = tuple(m for m in range(rows.ndim) if m != mode)

    def arguments(self, box: Box | None) -> tuple[Any, ...]:
        return self.mode, self.rows

    def outputs(self, shape: Sequence[int]) -> list[Output]:
        image = Output((shape[self.mode], self.rows.shape[self.mode]), (self.mode, None))
        return [image, Output(self.rows.shape, (None,) * len(shape))]


class Residual(Question):
    kernel = "residual"

    def __init__(self, form: Form) -> None:
        self.form, self.factors = form, form.factors

    def arguments(self, box: Box | None) -> tuple[Any, ...]:
        if box is None:
            return (self.form,)
        if isinstance(self.form, Tucker) and any(f is None for f in self.factors):
            return (Tucker(self.form.cut(box).core, self.cut_factors(box)),)
        return (self.form._replace(factors=self.cut_factors(box)),)  # type: ignore[arg-type]

    def outputs(self, shape: Sequence[int]) -> list[Output]:
        return [Output((), ())]


class RowEquations(Residual):
    kernel = "rows"

    def __init__(self, form: Form, mode: int) -> None:
        super().__init__(form)
        self.mode = mode
        self.rank = form.rank(mode)
        self.summed = tuple(m for m in range(len(self.factors)) if m != mode)

    def arguments(self, box: Box | None) -> tuple[Any, ...]:
        return *super().arguments(box), self.mode

    def outputs(self, shape: Sequence[int]) -> list[Output]:
        widths = self.rank, self.rank * (self.rank + 1) // 2
        return [Output((shape[self.mode], width), (self.mode, None)) for width in widths]


class Fibres(Question):
    """Chosen fibres along one mode. Each tile lies in one pencil: a row of chunks along it."""

    kernel = "fibres"

    def __init__(self, mode: int, pencils: dict[Modes, Sequence[Array]]) -> None:
        """`pencils` maps each pencil's first index in the other modes to indices inside it."""
        self.mode, self.pencils = mode, pencils
        ends = np.cumsum([len(index[0]) for index in pencils.values()]).tolist()
        self._columns = dict(zip(pencils, map(slice, [0, *ends], ends)))
        self.count = ends[-1]

    def _corner(self, box: Box) -> Modes:
        return tuple(rows.start for mode, rows in enumerate(box) if mode != self.mode)

    def arguments(self, box: Box | None) -> tuple[Any, ...]:
        index = (
            next(iter(self.pencils.values())) if box is None else self.pencils[self._corner(box)]
        )
        return self.mode, index

    def outputs(self, shape: Sequence[int]) -> list[Output]:
        return [Output((shape[self.mode], self.count), (self.mode, None))]

    def place(self, output: Output, box: Box) -> Box:
        return box[self.mode], self._columns[self._corner(box)]
