"""Console output: messages, progress bars and formatted metrics."""

import contextlib
import functools
from collections.abc import Callable, Iterable, Iterator, Mapping

import rich.console
import rich.progress

from tfreq.utils.public_api import format_message


class Console:
    """Prints messages, and shows progress bars in a terminal or a notebook.

    Args:
        quiet: Whether to print nothing.
        stderr: Whether to print to standard error instead of standard output.
    """

    def __init__(self, quiet: bool = False, stderr: bool = False) -> None:
        self.quiet = quiet
        # Markup is off, so that ids and column names from the data are printed verbatim.
        self._rich_console = rich.console.Console(
            quiet=quiet, stderr=stderr, markup=False, emoji=False, highlight=False
        )

    def log_info(self, *lines: str) -> None:
        """Prints each of `lines`, without wrapping it."""
        for line in lines:
            self._rich_console.print(format_message(line), soft_wrap=True)

    @contextlib.contextmanager
    def track_progress(
        self, title: str, total: int | None, completed: int = 0
    ) -> Iterator[Callable[..., None]]:
        """Context manager that shows a progress bar, and yields a function that advances it.

        That function adds its argument, by default 1, to the finished steps. No bar is shown if the
        console is quiet, or is neither a terminal nor a notebook.

        Args:
            title: The text beside the bar.
            total: The number of steps, or None if it is unknown.
            completed: The number of steps that are already finished.
        """
        console = self._rich_console
        if self.quiet or not (console.is_terminal or console.is_jupyter):
            yield lambda *_: None
            return
        with rich.progress.Progress(console=console, transient=True, refresh_per_second=2) as bar:
            task_id = bar.add_task(title, total=total, completed=completed)
            yield functools.partial(bar.advance, task_id)


def format_metrics(metrics: Mapping[str, float | None], names: Iterable[str]) -> str:
    """Formats the metrics of these `names` on one line. It skips absent and repeated names."""
    texts = []
    for name in dict.fromkeys(names):
        if name in metrics:
            value = metrics[name]
            texts.append(f"{name} n/a" if value is None else f"{name} {value:.4f}")
    return "  ".join(texts)
