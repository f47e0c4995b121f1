"""Bootstrap intervals for the quality checks' tables."""

import numpy as np

RESAMPLES = 2000


def with_intervals(values: np.ndarray) -> str:
    """Each column's mean, and its 95% interval over rows."""
    resampled = values[np.random.default_rng(0).integers(len(values), size=(RESAMPLES, len(values)))].mean(1)
    columns = zip(values.mean(0), *np.percentile(resampled, [2.5, 97.5], axis=0), strict=True)
    return " | ".join(f"{mean:.1f} ({low:.1f} to {high:.1f})" for mean, low, high in columns)
