"""What one thread of a block is in the middle of."""

import threading

from snugfit.runtime.capture.custom_functions import FunctionCall
from snugfit.runtime.capture.tally import Tally
from snugfit.runtime.tape.records import Kind


class Phase(threading.local):
    """Each thread sees its own fields, since autograd runs the CPU's nodes and each device's side by side."""

    output_kind: Kind | None = None  # what new tensors count as, where forward or backward does not tell
    is_recording = True
    tallies: tuple[Tally, ...] = ()
    function_call: FunctionCall | None = None  # the innermost that is running
    last_function_call: FunctionCall | None = None  # the latest to have returned
    last_written = 0  # the identity of the tensor that the latest in-place call wrote
