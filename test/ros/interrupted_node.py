"""A node that receives SIGINT during configure, inside a library that does not propagate the exception."""

import os
import signal
import time
from contextlib import suppress

from delta_perception.ros.program import NodeProgram
from delta_perception.ros.settings import NodeSettings
from delta_perception.shutdown import RETRY_PERIOD_S


def interrupt_and_block():
    signal.raise_signal(signal.SIGINT)
    time.sleep(600)


def convert_exception():
    try:
        interrupt_and_block()
    except BaseException:
        raise ValueError("could not determine the shape of object") from None


def suppress_exception():
    with suppress(BaseException):
        interrupt_and_block()


def raise_interrupt_in_exec():
    exec("interrupt_and_block()")


def raise_interrupt_in_finaliser():
    type("Finalised", (), {"__del__": lambda _: interrupt_and_block()})()


LIBRARIES = {
    function.__name__: function
    for function in (
        convert_exception,
        suppress_exception,
        raise_interrupt_in_exec,
        raise_interrupt_in_finaliser,
    )
}


def add_components(node):
    try:
        LIBRARIES[os.environ["LIBRARY"]]()
        time.sleep(600)
    finally:
        time.sleep(3 * RETRY_PERIOD_S)
        print("cleaned up", end="")


PROGRAM = NodeProgram("interrupted_node", (NodeSettings,), add_components)

if __name__ == "__main__":
    PROGRAM.run()
