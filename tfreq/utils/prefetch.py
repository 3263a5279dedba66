"""A parallel `map` that computes results ahead of their consumer."""

import collections
import concurrent.futures
from collections.abc import Callable, Iterable, Iterator


def prefetch_map[T, R](
    function: Callable[[T], R], arguments: Iterable[T], thread_count: int, buffer_size: int
) -> Iterator[R]:
    """Yields `function(argument)` for each argument in order, prefetched by a thread pool.

    Args:
        function: Runs in a background thread.
        arguments: Read in the consumer's thread.
        thread_count: The size of the pool.
        buffer_size: The number of results that are computed while the consumer uses one.
    """
    pool = concurrent.futures.ThreadPoolExecutor(thread_count)
    futures = collections.deque[concurrent.futures.Future[R]]()
    try:
        for argument in arguments:
            futures.append(pool.submit(function, argument))
            if len(futures) > buffer_size:
                yield futures.popleft().result()
        while futures:
            yield futures.popleft().result()
    finally:
        pool.shutdown(wait=False)
