"""Signals as a polite request to stop. This module imports nothing heavy, so a command can listen from its start."""

import contextlib
import signal
import threading
from collections.abc import Iterator
from typing import Any

NAMES = ("SIGTERM", "SIGINT", "SIGUSR1", "SIGUSR2")
received: list[str] = []  # while `listening`
_on_second_interrupt: list[Any] = []  # likewise


def _note(number: int, frame: Any) -> None:
    received.append(signal.Signals(number).name)
    if number == signal.SIGINT:
        signal.signal(signal.SIGINT, _on_second_interrupt[0])


@contextlib.contextmanager
def listening(kill_on_second_interrupt: bool = False) -> Iterator[None]:
    """Note signals in `received` instead of dying. A second Ctrl-C raises as usual or, if asked, kills at once."""
    if _on_second_interrupt or threading.current_thread() is not threading.main_thread():
        yield
        return
    _on_second_interrupt.append(signal.SIG_DFL if kill_on_second_interrupt else signal.default_int_handler)
    before = {name: signal.signal(getattr(signal, name), _note) for name in NAMES if hasattr(signal, name)}
    try:
        yield
    finally:
        for name, handler in before.items():
            signal.signal(getattr(signal, name), handler or signal.SIG_DFL)
        received.clear()
        _on_second_interrupt.clear()
