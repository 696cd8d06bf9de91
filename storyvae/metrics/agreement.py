"""How far raters agree."""

from collections.abc import Iterable, Sequence

import numpy as np


def krippendorff_alpha(items: Iterable[Sequence[int]]) -> float | None:
    """Interval alpha, from each item's ratings: 1 is full agreement, and 0 is chance.

    With two possible ratings it is the nominal alpha too. It is None unless some item has two
    ratings and the ratings of such items differ somewhere.
    """
    rated = [np.array(ratings) for ratings in items if len(ratings) > 1]
    if not rated or not (total := np.concatenate(rated).var(ddof=1)):
        return None
    within = np.average([x.var(ddof=1) for x in rated], weights=[len(x) for x in rated])
    return float(1 - within / total)
