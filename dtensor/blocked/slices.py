"""Some of a tensor's slices along one mode, as a tensor that reads only their chunks."""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from dtensor.blocked.graph import Scheduler
from dtensor.blocked.questions import Output, Projection, Question
from dtensor.blocked.tensor import BlockedTensor
from dtensor.kernels.products import Array, Box, Factors, energy


def widest_choice(tensor: BlockedTensor) -> int:
    """The mode whose slices can be sampled most finely; the slowest in storage among equals."""
    source = tensor.source
    return max(source.axes, key=lambda mode: min(len(source.edges[mode]) - 1, 64))


def slabs(tensor: BlockedTensor, mode: int, most: int) -> list[slice]:
    """`mode` cut into at most `most` ranges of whole chunks."""
    source = tensor.source
    edges = np.arange(tensor.shape[mode] + 1) if source.resident else source.edges[mode]
    chosen = np.linspace(0, len(edges) - 1, min(most, len(edges) - 1) + 1).round().astype(int)
    return [slice(int(a), int(b)) for a, b in zip(edges[chosen[:-1]], edges[chosen[1:]])]


class Slices:
    """The ranges `runs` of one mode, side by side. A question costs their share of a pass."""

    def __init__(self, tensor: BlockedTensor, mode: int, runs: Sequence[slice]) -> None:
        self.tensor, self.mode, self.runs = tensor, mode, runs
        self.rows = np.concatenate([np.arange(run.start, run.stop) for run in runs])
        """Their indices in the whole tensor, ascending."""
        self.share = len(self.rows) / tensor.shape[mode]
        self.shape = (*tensor.shape[:mode], len(self.rows), *tensor.shape[mode + 1 :])
        self.budget, self.is_sparse = tensor.budget, tensor.is_sparse
        self.energy = math.nan
        """Their squared norm, once they have been read."""

    def project(self, factors: Factors) -> Array:
        """As `BlockedTensor.project`, with a factor that has only these slices' rows."""
        question, tensor, mode = Projection(factors, [()], [None]), self.tensor, self.mode
        boxes = [
            (*tile[:mode], slice(low, high), *tile[mode + 1 :])
            for tile in tensor.tiles(question, Scheduler(tensor.source))
            for run in self.runs
            if (low := max(run.start, tile[mode].start)) < (high := min(run.stop, tile[mode].stop))
        ]
        view, total = tensor.ask(_OnSlices(question, self), boxes, self.share)
        self.energy = float(total)
        return view


def project_slices(block: Any, *arguments: Any) -> list[Array]:
    """A block's projection, and its squared norm. Only a dense block measures that on the way."""
    block.reading = block.reading._replace(measure=True)
    views = block.project(*arguments)
    return [*views, np.array(energy(block.data) if block.energy is None else block.energy)]


class _OnSlices(Question):
    """A projection of `Slices`, put to tiles of the whole tensor."""

    kernel = staticmethod(project_slices)

    def __init__(self, question: Projection, slices: Slices) -> None:
        self.question, self.slices = question, slices

    def _local(self, box: Box) -> Box:
        mode = self.slices.mode
        start = int(np.searchsorted(self.slices.rows, box[mode].start))
        rows = slice(start, start + box[mode].stop - box[mode].start)
        return (*box[:mode], rows, *box[mode + 1 :])

    def arguments(self, box: Box | None) -> tuple[Any, ...]:
        assert box is not None
        return self.question.arguments(self._local(box))

    def outputs(self, shape: Sequence[int]) -> list[Output]:
        return [*self.question.outputs(self.slices.shape), Output((), ())]

    def place(self, output: Output, box: Box) -> Box:
        return self.question.place(output, self._local(box))
