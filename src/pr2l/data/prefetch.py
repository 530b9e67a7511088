"""Prefetches on threads. Copying, hashing and decoding release the GIL."""

from collections import deque
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor

# The number of threads for work on single frames. More threads would only wait for the GIL.
FRAME_THREAD_COUNT = 4


def iterate_prefetched[Request, Result](
    load: Callable[[Request], Result], requests: Iterable[Request], thread_count: int = 1
) -> Iterator[Result]:
    """Yield `map(load, requests)`, and compute up to `thread_count` results in advance."""
    with ThreadPoolExecutor(thread_count) as executor:
        pending: deque[Future[Result]] = deque()
        for request in requests:
            pending.append(executor.submit(load, request))
            if len(pending) > thread_count:
                yield pending.popleft().result()
        while pending:
            yield pending.popleft().result()
