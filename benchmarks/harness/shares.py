"""A count of hits as two cells of a table."""

import math
from collections.abc import Sequence


def share(hits: Sequence[bool]) -> str:
    """With Wilson's 95% interval, which holds for a few dozen rows and near 0 or 100."""
    count, z = len(hits), 1.96
    middle = (sum(hits) + z * z / 2) / (count + z * z)
    half = z * math.sqrt(sum(hits) * (count - sum(hits)) / count + z * z / 4) / (count + z * z)
    interval = f"{100 * max(0, middle - half):.1f} to {100 * (middle + half):.1f}"
    return f"{sum(hits)} of {count} | {100 * sum(hits) / count:.1f} ({interval})"
