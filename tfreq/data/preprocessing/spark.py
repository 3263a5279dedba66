"""The executor for a Spark cluster. Its workers need tfreq, the log and the output directory."""

import contextlib
import functools
import importlib.util
import json
import os
import re
import sys
from collections.abc import Callable, Iterator, Sequence
from typing import Any, override

from tfreq.data.preprocessing.executors import BlockGroup, Executor, LocalExecutor, RoutedBlocks
from tfreq.errors import TfreqError

# A worker's exception reaches the driver only as text, in which this precedes the JSON message.
ERROR_PREFIX = "tfreq error: "


@contextlib.contextmanager
def open_executor(master: str | None) -> Iterator[Executor]:
    """Context manager that yields an executor on the Spark `master`, or a local one if None.

    A Spark context that the caller has started is used as it is, and is left running.
    """
    if not master:
        yield LocalExecutor()
        return
    if not importlib.util.find_spec("pyspark"):
        raise TfreqError(
            "Spark needs the spark extra: pip install '.[spark]' in tfreq's directory."
        )
    import pyspark

    if master.startswith("local"):
        os.environ.setdefault("PYSPARK_PYTHON", sys.executable)
    settings = pyspark.SparkConf().setMaster(master).setAppName("tfreq")
    settings.setAll([("spark.driver.maxResultSize", "0"), ("spark.log.level", "FATAL")])
    creates_context = pyspark.SparkContext._active_spark_context is None
    with _translate_spark_errors(master):
        context = pyspark.SparkContext.getOrCreate(settings)
    try:
        yield _SparkExecutor(context)
    finally:
        if creates_context:
            context.stop()


class _SparkExecutor(Executor):
    """Runs tasks on the workers of a `pyspark.SparkContext`."""

    def __init__(self, context: Any) -> None:
        self._context = context

    @override
    def map_tasks[T, R](self, function: Callable[[T], R], tasks: Sequence[T]) -> list[R]:
        """Applies `function` to each of `tasks`, as one Spark task each."""
        with _translate_spark_errors(self._context.master):
            rdd = self._context.parallelize(tasks, len(tasks))
            return rdd.map(functools.partial(_call_on_worker, function)).collect()

    @override
    def _run_shuffle(
        self,
        tasks: Sequence[Any],
        first_step: Callable[[Any], RoutedBlocks],
        middle_steps: Sequence[Callable[[BlockGroup], RoutedBlocks]],
        last_step: Callable[[BlockGroup], Any],
        parallelism: int,
    ) -> list[Any]:
        """Runs a multi-step MapReduce job on Spark, and returns the results of `last_step`.

        Between two steps, `groupByKey` regroups the serialized tables into `parallelism`
        partitions.
        """
        with _translate_spark_errors(self._context.master):
            rdd = self._context.parallelize(tasks, len(tasks))
            for step in first_step, *middle_steps:
                blocks = rdd.flatMap(functools.partial(_iterate_on_worker, step))
                rdd = blocks.groupByKey(numPartitions=parallelism, partitionFunc=int)
            return rdd.map(functools.partial(_call_on_worker, last_step)).collect()


def _call_on_worker(function: Callable[[Any], Any], task: Any) -> Any:
    """Returns `function(task)`, and encodes a `TfreqError` for the driver."""
    with _encode_worker_errors():
        return function(task)


def _iterate_on_worker(function: Callable[[Any], RoutedBlocks], task: Any) -> RoutedBlocks:
    """Yields from `function(task)` on a Spark worker, and encodes a `TfreqError` for the driver."""
    with _encode_worker_errors():
        yield from function(task)


@contextlib.contextmanager
def _encode_worker_errors() -> Iterator[None]:
    """Context manager that reraises a `TfreqError` as a `RuntimeError` for the Spark driver.

    Its text is `ERROR_PREFIX` and the message as JSON. The Spark driver receives only the text of a
    worker's stack trace, and extracts the message from it.
    """
    try:
        yield
    except TfreqError as error:
        raise RuntimeError(ERROR_PREFIX + json.dumps(str(error))) from None


@contextlib.contextmanager
def _translate_spark_errors(master: str) -> Iterator[None]:
    """Context manager that reraises a Spark error as a `TfreqError`.

    It has the message of a worker's `TfreqError`, or else the causes of the Spark error.
    """
    from py4j.protocol import Py4JError
    from pyspark.errors import PySparkException

    try:
        yield
    except (Py4JError, PySparkException) as error:
        text = str(error)
        if match := re.search(f'{ERROR_PREFIX}(".*")', text):
            raise TfreqError(json.loads(match[1])) from None
        # A Java stack trace has an indented line for each call.
        causes = dict.fromkeys(line for line in text.splitlines() if line[:1].strip())
        raise TfreqError("\n".join([f"Spark failed at {master}:", *causes])) from None
