"""Gathers prompts into the groups that are decoded together.

A bad prompt's error waits until those before it have been handed out.
"""

import queue
import threading
from collections.abc import Iterator
from typing import TypeVar

from specdec.errors import SpecdecError

_T = TypeVar("_T")


def full_groups(items: Iterator[_T], size: int) -> Iterator[list[_T]]:
    group: list[_T] = []
    try:
        for item in items:
            group.append(item)
            if len(group) == size:
                yield group
                group = []
    except SpecdecError:
        if group:
            yield group
        raise
    if group:
        yield group


def arrived_groups(items: Iterator[_T], size: int) -> Iterator[list[_T]]:
    """Waits for one item only, since whoever writes to a pipe may be waiting for its answer."""
    arrived: queue.Queue[_T | Exception] = queue.Queue(size)

    def read() -> None:
        try:
            while True:
                arrived.put(next(items))
        except Exception as ending:
            arrived.put(ending)

    threading.Thread(target=read, daemon=True).start()
    group: list[_T] = []
    while not isinstance(item := arrived.get(), Exception):
        group.append(item)
        if len(group) == size or arrived.empty():
            yield group
            group = []
    if group:
        yield group
    if not isinstance(item, StopIteration):
        raise item
