"""Defers the process signals SIGINT (Ctrl-C) and SIGTERM until a checkpoint is written."""

import contextlib
import signal
import threading
from collections.abc import Iterator


class TrainingInterrupted(KeyboardInterrupt):
    """Training received the process signal `signal_number`, and has saved its state."""

    def __init__(self, signal_number: int) -> None:
        super().__init__(
            "Training was stopped and its state was saved. Run the same command to resume."
        )
        self.signal_number = signal_number


@contextlib.contextmanager
def defer_stop_signals() -> Iterator[list[int]]:
    """Context manager that records the first SIGINT or SIGTERM, instead of handling it.

    It yields the list to which that signal's number is appended. A second signal goes to the
    original handler. Outside the main thread, where Python cannot install handlers, the list stays
    empty.
    """
    received_signals: list[int] = []
    original_handlers = {}
    if threading.current_thread() is threading.main_thread():
        for signal_number in signal.SIGINT, signal.SIGTERM:
            original_handlers[signal_number] = signal.getsignal(signal_number) or signal.SIG_DFL

    def restore_handlers() -> None:
        """Reinstalls the original handlers of SIGINT and SIGTERM."""
        for signal_number, handler in original_handlers.items():
            signal.signal(signal_number, handler)

    def record_signal(signal_number: int, _frame: object) -> None:
        """Records a SIGINT or SIGTERM, and restores the original handlers for the next one."""
        received_signals.append(signal_number)
        restore_handlers()

    for signal_number in original_handlers:
        signal.signal(signal_number, record_signal)
    try:
        yield received_signals
    finally:
        restore_handlers()
