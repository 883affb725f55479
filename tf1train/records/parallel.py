"""Work on many files or items at once."""

import collections
import itertools
import os
from concurrent.futures import ThreadPoolExecutor
from typing import Any, Callable, Deque, Iterator, List, Sequence, TypeVar

from tf1train.console import progress_bar
from tf1train.errors import DataError
from tf1train.storage.bucket import is_remote
from tf1train.storage.client import CONNECTIONS, is_in_use

Item = TypeVar("Item")
Result = TypeVar("Result")


def usable_cores() -> int:
    return min(len(os.sched_getaffinity(0)), 64)


def for_each_file(work: Callable[[str], Result], files: Sequence[str], description: str) -> List[Result]:
    """Runs `work`, which should release the GIL, on all cores."""
    threads = CONNECTIONS if any(map(is_remote, files)) else usable_cores()
    with ThreadPoolExecutor(threads) as pool, progress_bar(description, len(files), " files") as bar:
        results = []
        for result in pool.map(work, files):
            results.append(result)
            bar.update()
        return results


def in_parallel(make: Callable[[Item], Any], items: Sequence[Item]) -> Iterator[Any]:
    """Each result in order, or the DataError that stands for it. Only a few are held at a time."""

    def attempt(item: Item) -> Any:
        try:
            return make(item)
        except DataError as error:
            return error

    threads = max(usable_cores(), CONNECTIONS if is_in_use() else 1)
    with ThreadPoolExecutor(threads) as pool:
        futures = (pool.submit(attempt, item) for item in items)
        ahead: Deque = collections.deque(itertools.islice(futures, 4 * threads))
        while ahead:
            ahead.extend(itertools.islice(futures, 1))
            yield ahead.popleft().result()


def batched(items: Iterator[Item], size: int) -> Iterator[List[Item]]:
    return iter(lambda: list(itertools.islice(items, size)), [])
