"""The seeded split of a corpus that comes without one."""

from collections.abc import Sequence

from storyvae.data.corpus import shuffled
from storyvae.errors import UserError


def hold_out(keys: Sequence[str], wanted: Sequence[str], seed: int) -> dict[str, list[int]]:
    """The places of the stories in each split: up to a tenth in each wanted one, the rest in train.

    Stories with the same key stay together, or validation would hold prompts that were trained on.
    """
    by_key: dict[str, list[int]] = {}
    for place, key in enumerate(keys):
        by_key.setdefault(key, []).append(place)
    groups = list(by_key.values())
    if len(groups) <= len(wanted):
        raise UserError(
            f"--train holds {len(keys)} stories with {len(groups)} different titles, too few to "
            "split; add more, or give --valid."
        )
    tenth = max(1, round(len(keys) / 10))
    splits: dict[str, list[int]] = {name: [] for name in wanted}
    train = []
    for group in (groups[i] for i in shuffled(len(groups), seed)):
        room = next((part for part in splits.values() if len(part) + len(group) <= tenth), None)
        if room is None:
            train.append(group)
        else:
            room += group
    for part in splits.values():
        if not part:  # Every title that is left has more than a tenth of the stories.
            train.sort(key=len)
            part += train.pop(0)
    splits["train"] = [place for group in train for place in group]
    return {name: sorted(part) for name, part in splits.items()}
