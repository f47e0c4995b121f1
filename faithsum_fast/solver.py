"""How a ContextCiter fits its scores, under the names that `context_cite.solver` has."""

from abc import ABC, abstractmethod

import numpy as np

from faithsum_fast.attribution import contextcite

__all__ = ["BaseSolver", "LassoRegression"]


class BaseSolver(ABC):
    @abstractmethod
    def fit(self, masks: np.ndarray, outputs: np.ndarray, num_output_tokens: int) -> tuple[np.ndarray, float]:
        """From masks [ablations, sources] and outputs [ablations] to weights [sources] and a bias."""


class LassoRegression(BaseSolver):
    def __init__(self, lasso_alpha: float = contextcite.LASSO_ALPHA) -> None:
        self.lasso_alpha = lasso_alpha

    def fit(self, masks: np.ndarray, outputs: np.ndarray, num_output_tokens: int) -> tuple[np.ndarray, float]:
        return contextcite.fit(masks, outputs, num_output_tokens, self.lasso_alpha)
