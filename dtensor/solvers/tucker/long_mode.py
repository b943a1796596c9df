"""Updating a long mode's basis and contracting with it, in the same pass.

The mode's slices are small, so a tile holds them whole. It can then form its rows of Y = X(n) Wᵀ
and go straight on to its share of Yᵀ X(n). With Y = QR, the new basis is Q, and the view Qᵀ X(n)
follows from R. So a pass is a whole sweep, and the view, on which all else happens, is tiny.
"""

import numpy as np

from dtensor.blocked import BlockedTensor
from dtensor.kernels.products import Array, Factors, energy, expand, fold, project, unfold, without
from dtensor.kernels.subspaces import extended, leading, orthonormal, outside, random_basis, widen
from dtensor.solvers.tucker.truncation import Ranks, narrow
from dtensor.solvers.tucker.updates import PROBES


def row_basis(
    tensor: BlockedTensor,
    view: Array | None,
    bases: Factors,
    ranks: Ranks,
    mode: int,
    width: int,
    rng: np.random.Generator,
) -> Array:
    """Wᵀ: the model's row space, then the most of what else the last view held, then probes."""
    entries = tensor.size // tensor.shape[mode]
    width = min(width, entries)
    if view is None:
        return random_basis(entries, width, rng)
    factors = without(narrow(bases, ranks), mode)
    core = project(view, factors)
    matrix = unfold(core, mode)
    main = leading(matrix.T, min(ranks[mode] or 0, matrix.shape[1]))
    main = unfold(expand(fold(main.T, core.shape, mode), factors), mode).T
    if (spare := min(width - main.shape[1] - PROBES, len(matrix))) > 0:
        rest = leading(outside(unfold(view, mode).T, main), spare)
        main = orthonormal(np.hstack([main, rest]))
    return widen(main, width, rng)


def update_long(
    tensor: BlockedTensor, mode: int, rows: Array, rank: int, width: int, rng: np.random.Generator
) -> tuple[Array, Array]:
    """From one pass with the `row_basis`: the new basis, and the tensor contracted with it.

    The basis begins with HOOI's update for the first `rank` of those rows.
    """
    answers = tensor.power_step(mode, fold(rows.T, tensor.shape, mode))
    basis, view = answers[0].astype(np.float64, copy=False), unfold(answers[1], mode)
    gram = basis.T @ basis
    # Where the columns of Y nearly cancel, the view would be all rounding error.
    least = max(8 * float(np.finfo(tensor.precision).eps), 1e-13)
    while True:
        norms = np.sqrt(gram.diagonal())
        norms = np.where(norms > 0, norms, np.inf)
        squares, vectors = np.linalg.eigh(gram / np.outer(norms, norms))
        kept = squares > least
        change = vectors[:, kept] / np.sqrt(squares[kept]) / norms[:, None]
        if energy(view := change.T @ view):
            rotation = leading(view, len(view))
            if rank:
                rotation = extended(leading(view @ rows[:, :rank], min(rank, len(view))), rotation)
            change, view = change @ rotation, rotation.T @ view
        basis = basis @ change
        if (squares[kept] > 0.01).all():
            break
        gram = basis.T @ basis  # Gram-Schmidt, too, needs a second round after cancellation
    basis, view = widen(basis, width, rng), np.pad(view, ((0, width - len(view)), (0, 0)))
    return basis, fold(view, tensor.shape, mode)
