"""One set as a training and an evaluation set."""

import collections
import random
from typing import Callable, Dict, Hashable, List, Sequence, TypeVar

Item = TypeVar("Item")


def split(
    items: Sequence[Item], eval_share: float, seed: int, kind: Callable[[Item], Hashable]
) -> Dict[str, List[Item]]:
    """A seeded split in which each kind of item has its share, as nearly as whole numbers allow."""
    order = list(items)
    random.Random(seed).shuffle(order)
    by_kind: Dict[Hashable, List[int]] = collections.defaultdict(list)
    for number, item in enumerate(order):
        by_kind[kind(item)].append(number)
    wanted = min(max(round(len(order) * eval_share), 1), len(order) - 1) if eval_share else 0
    # The last of a kind is the last to be held out.
    ranks = sorted(
        ((n + 0.5) / len(same) + (n + 1 == len(same)), at) for same in by_kind.values() for n, at in enumerate(same)
    )
    held_out = {at for _, at in ranks[:wanted]}
    sets = {"train": [item for at, item in enumerate(order) if at not in held_out]}
    return {**sets, "eval": [order[at] for at in sorted(held_out)]} if held_out else sets
