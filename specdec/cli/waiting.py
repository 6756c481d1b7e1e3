"""While a command works: the library's notices, and a Ctrl-C that XLA cannot hold up."""

import logging
import os
import signal
import socket
import sys
import threading
import time

from specdec.decoding.notices import LOGGER

INTERRUPTED = 130
_GRACE_SECONDS = 1.0


def show_notices() -> None:
    """Prints them on standard error, whether or not that is a terminal."""
    LOGGER.addHandler(logging.StreamHandler(sys.stderr))
    LOGGER.setLevel(logging.INFO)
    LOGGER.propagate = False


def exit_soon_after_interrupt() -> None:
    """For commands with nothing to save. Native code can keep Python from hearing Ctrl-C."""
    reader, writer = socket.socketpair()
    writer.setblocking(False)
    signal.set_wakeup_fd(writer.detach())

    def watch() -> None:
        while signal.SIGINT not in reader.recv(64):
            pass
        time.sleep(_GRACE_SECONDS)
        os._exit(INTERRUPTED)

    threading.Thread(target=watch, daemon=True).start()
