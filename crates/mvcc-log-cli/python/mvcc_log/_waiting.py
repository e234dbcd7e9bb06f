"""One implementation for `for` and `async for`.

The readers are generators that yield a `Wait` wherever they would block. A plain loop blocks on it, and an async one awaits it.
"""

import asyncio
import os
import selectors
from abc import ABC, abstractmethod
from collections.abc import AsyncIterator, Callable, Generator, Iterator
from contextlib import closing
from typing import TypeVar

T = TypeVar("T")


class Wait(ABC):
    @abstractmethod
    def block(self) -> None: ...

    @abstractmethod
    async def suspend(self) -> None: ...


class Readable(Wait):
    """Until a pipe has data or has closed."""

    def __init__(self, descriptor: int) -> None:
        self._descriptor = descriptor

    def block(self) -> None:
        with selectors.PollSelector() as selector:
            selector.register(self._descriptor, selectors.EVENT_READ)
            selector.select()

    async def suspend(self) -> None:
        loop, readable = asyncio.get_running_loop(), asyncio.Event()
        # Another task may close the stream meanwhile, and the event loop would never report a descriptor that is closed.
        descriptor = os.dup(self._descriptor)
        try:
            loop.add_reader(descriptor, readable.set)
            await readable.wait()
        finally:
            loop.remove_reader(descriptor)
            os.close(descriptor)


class Call(Wait):
    """Until a function that may be slow has returned."""

    def __init__(self, function: Callable[[], object]) -> None:
        self._function = function

    def block(self) -> None:
        self._function()

    async def suspend(self) -> None:
        await asyncio.to_thread(self._function)


Steps = Generator[T | Wait, None, None]


def blocking(steps: Steps[T]) -> Iterator[T]:
    with closing(steps):
        for step in steps:
            if isinstance(step, Wait):
                step.block()
            else:
                yield step


class Suspending(AsyncIterator[T]):
    """Not an async generator, which after a `break` would keep its child until the event loop got round to it."""

    def __init__(self, steps: Steps[T]) -> None:
        self._steps = steps

    async def __anext__(self) -> T:
        for step in self._steps:
            if not isinstance(step, Wait):
                return step
            try:
                await step.suspend()
            except BaseException:
                self._steps.close()
                raise
        raise StopAsyncIteration

    def __del__(self) -> None:
        self._steps.close()
