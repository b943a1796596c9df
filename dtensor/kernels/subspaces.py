"""Orthonormal bases and leading singular vectors of matrices in memory."""

from typing import Any

import numpy as np

from dtensor.kernels.products import Array, energy

_KRYLOV_STEPS = 4


def orthonormal(matrix: Array) -> Array:
    """An orthonormal basis whose first j columns span the first j of `matrix`, for every j."""
    if len(matrix) > 8 * matrix.shape[1] and matrix.size > 2048:
        # Cholesky QR is several times as fast on tall matrices, and exact if run twice.
        basis = matrix
        for _ in range(2):
            gram = basis.T @ basis
            try:
                root = np.linalg.cholesky(gram)
            except np.linalg.LinAlgError:
                break
            independence = np.min(root.diagonal() ** 2 / gram.diagonal())
            if not independence > 1e-9:
                break
            basis = basis @ np.linalg.inv(root).T
            if independence > 0.5:
                return basis
    return np.linalg.qr(matrix)[0]


def extended(basis: Array, more: Any) -> Array:
    """`basis`, then orthonormal columns for what else `more` spans."""
    joint = orthonormal(np.hstack([basis, more]))
    joint[:, : basis.shape[1]] = basis
    return joint


def widen(basis: Array, width: int, rng: np.random.Generator) -> Array:
    """`basis` with random orthonormal columns added until it has `width`."""
    missing = width - basis.shape[1]
    return extended(basis, rng.standard_normal((len(basis), missing))) if missing > 0 else basis


def random_basis(size: int, width: int, rng: np.random.Generator) -> Array:
    return orthonormal(rng.standard_normal((size, width)))


def resolves(energies: Array, count: int) -> bool:
    """Whether a Gram matrix with these descending eigenvalues gives `count` accurate vectors.

    Squaring hides singular values below 1e-8 of the largest. That does no harm if those kept
    are all large, or if what is dropped is larger than the damage.
    """
    dropped = energies[min(count, len(energies) - 1)]
    return bool(energies[count - 1] > 1e-4 * energies[0] or dropped > 1e-11 * energies[0])


def leading(matrix: Array, count: int) -> Array:
    """The `count` leading left singular vectors, completed if the matrix has too few."""
    rows, columns = matrix.shape
    found = min(count, columns)
    tall = rows > columns
    energies, vectors = np.linalg.eigh(matrix.T @ matrix if tall else matrix @ matrix.T)
    if resolves(energies[::-1], found):
        vectors = np.ascontiguousarray(vectors[:, : -found - 1 : -1])
        basis = orthonormal(matrix @ vectors) if tall else vectors
    else:
        square = matrix if tall else np.transpose(np.linalg.qr(matrix.T, mode="r"))
        basis = np.linalg.svd(square, full_matrices=False)[0][:, :found]
    return basis if found == count else widen(basis, count, np.random.default_rng(0))


def is_small(matrix: Array, count: int) -> bool:
    """Whether `leading` costs no more than a step of iteration would."""
    short, long = sorted(matrix.shape)
    # The Gram matrix and its eigenvectors, against a few products with `count` columns.
    return short <= 3 * count + 16 or short * (long + 12 * short) <= 12 * long * count


def improve(matrix: Array, basis: Array, rank: int = 0, tol: float = np.inf) -> Array:
    """Move `basis` towards the leading left singular vectors, and order it like them.

    Block Krylov steps, until one adds at most `tol` to the squared norm that the first `rank`
    columns capture. A step costs three products, where `leading` costs the eigenvectors of a
    whole Gram matrix. The result never captures less than `basis`.
    """
    width = basis.shape[1]
    if is_small(matrix, width):
        return leading(matrix, width)
    seen = basis.T @ matrix
    for step in range(_KRYLOV_STEPS):
        before = energy(seen[:rank])
        fresh = outside(matrix @ orthonormal(seen.T), basis)
        if step and 100 * energy(fresh[:, :rank]) <= tol:  # the residual shows that little is left
            break
        space = orthonormal(np.hstack([basis, fresh]))
        seen = space.T @ matrix
        rotation = leading(seen, width)
        basis, seen = space @ rotation, rotation.T @ seen
        if energy(seen[:rank]) - before <= tol:
            break
    return basis


def power_step(matrix: Array, basis: Array) -> Array:
    """A matrix with the span of matrix @ matrix.T @ basis, its condition number not squared."""
    rows = (matrix.T @ basis.astype(matrix.dtype, copy=False)).astype(np.float64, copy=False)
    image = matrix @ orthonormal(rows).astype(matrix.dtype, copy=False)
    missing = basis.shape[1] - image.shape[1]  # if the matrix is narrower than the basis
    return np.pad(image, ((0, 0), (0, missing))) if missing else image


def condensed(matrix: Array, width: int) -> Array:
    """`width` columns with nearly the leading left singular vectors and values of a wide matrix."""
    few = matrix[:, :: max(1, matrix.shape[1] // (3 * width))].astype(np.float64)
    return power_step(matrix, leading(few, width)).astype(np.float64, copy=False)


def outside(matrix: Array, basis: Array) -> Array:
    """The part of each column of `matrix` that is orthogonal to `basis`."""
    return matrix - basis @ (basis.T @ matrix)
