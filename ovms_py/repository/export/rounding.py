"""Rounding a matrix to four bits so that its products stay right, as GPTQ does (Frantar et al., 2022).

Columns are rounded one at a time, and each makes up for the errors of those before it, as far as their inputs move
together. NNCF has this too, but takes hours where this takes minutes.
"""

from dataclasses import dataclass

import torch

_LEVELS = 16
_BLOCK = 128  # columns whose errors reach the others in one matrix product
_SLICE = 1024
# Added to each input's variance, as a share of it. The samples are few, and other text moves in other ways.
_DAMPING = 0.05
# Times the median token's. A text's first token can be ten thousand times as strong, and all others would pay for it.
_STRONGEST_TOKEN = 4


@dataclass(frozen=True)
class Grid:
    """A weight is its whole number, less the zero, times the step. A group of columns shares those two in each row."""

    steps: torch.Tensor
    zeros: torch.Tensor
    lowest: int  # of the whole numbers

    def weights(self, whole: torch.Tensor) -> torch.Tensor:
        return ((whole.reshape(*self.steps.shape, -1) - self.zeros[..., None]) * self.steps[..., None]).flatten(1)


class Inputs:
    """How the inputs of a layer vary together, from a row of `samples` for each token."""

    def __init__(self, samples: torch.Tensor) -> None:
        samples = samples.float()
        strengths = torch.linalg.vector_norm(samples, dim=1, keepdim=True) + 1e-12
        samples = samples * (_STRONGEST_TOKEN * strengths.median() / strengths).clamp(max=1)
        # The strongest input is last, and is rounded first: the weaker ones are then all free to make up for it.
        self.order = torch.linalg.vector_norm(samples, dim=0).argsort()
        samples = samples[:, self.order]
        moments = samples.new_zeros(len(self.order), len(self.order))
        for start in range(0, len(moments), _SLICE):  # only the lower half is read
            end = start + _SLICE
            moments[start:end, :end] = samples[:, start:end].T @ samples[:, :end]
        variances = moments.diagonal()
        variances += _DAMPING * (variances + variances.median()) + 1e-12  # an input may be zero throughout
        self.shares = torch.linalg.cholesky(moments)  # [i, j]: how much of column i's error column j takes on
        self.shares /= self.shares.diagonal().clone()


def whole_numbers(weights: torch.Tensor, grid: Grid, inputs: Inputs) -> torch.Tensor:
    """Those on `grid` whose products with such inputs are nearest to the products of `weights`."""
    groups = (inputs.order // (weights.shape[1] // grid.steps.shape[1])).tolist()
    # Transposed, so that a column lies together in memory.
    steps, zeros = grid.steps.T.contiguous(), grid.zeros.T.contiguous()
    errors = weights.T[inputs.order].float().contiguous()  # a column's weights, until it is rounded
    whole = torch.empty_like(errors, dtype=torch.int8)
    for end in range(len(errors), 0, -_BLOCK):
        start = max(end - _BLOCK, 0)
        targets = errors[start:end].addmm(inputs.shares[end:, start:end].T, errors[end:])
        shares = inputs.shares[start:end, start:end].T.contiguous()
        for column in reversed(range(start, end)):
            at, step, zero = column - start, steps[groups[column]], zeros[groups[column]]
            target = targets[at].addmv(errors[column + 1 : end].T, shares[at, at + 1 :])
            nearest = zero.addcdiv(target, step).round_().clamp_(grid.lowest, grid.lowest + _LEVELS - 1)
            whole[column] = nearest
            errors[column].addcmul_(zero - nearest, step)
    return whole[inputs.order.argsort()].T.contiguous()
