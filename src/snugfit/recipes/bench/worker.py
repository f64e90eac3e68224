"""A `Runner` in a process of its own, so that no method meets another's heap, caches or compiler."""

import contextlib
import multiprocessing
import os
import signal
from collections.abc import Callable
from typing import Any, Concatenate, ParamSpec, Self, TypeVar

from snugfit.errors import CommandError, LimitNotMet, first_line
from snugfit.recipes.bench.catalogue import Job
from snugfit.recipes.bench.methods import Method
from snugfit.recipes.bench.runner import Runner
from snugfit.runtime.refusal import BudgetError

P = ParamSpec("P")
T = TypeVar("T")


class Worker:
    """It starts to load PyTorch at once, and takes no more memory until it is given a method."""

    def __init__(self) -> None:
        context = multiprocessing.get_context("spawn")
        self._pipe, theirs = context.Pipe()
        self._process = context.Process(target=_serve, args=(theirs,))
        # The process inherits this, so Ctrl-C is for the command alone even while PyTorch loads.
        handler = signal.signal(signal.SIGINT, signal.SIG_IGN)
        try:
            self._process.start()
        finally:
            signal.signal(signal.SIGINT, handler)
        theirs.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def close(self) -> None:
        self._process.kill()
        self._process.join()
        self._pipe.close()

    def take_on(self, job: Job, method: Method) -> None:
        self._ask((job, method))

    def call(self, action: Callable[Concatenate[Runner, P], T], *args: P.args, **kwargs: P.kwargs) -> T:
        result: T = self._ask((action, args, kwargs))
        return result

    def _ask(self, request: object) -> Any:
        try:
            self._pipe.send(request)
            reply = self._pipe.recv()
        except (EOFError, OSError):
            self._process.join()
            raise CommandError(
                f"its process ended with status {self._process.exitcode}. If memory ran out, try --quick."
            ) from None
        if isinstance(reply, CommandError):
            raise reply
        return reply


def _serve(pipe: Any) -> None:
    os.dup2(2, 1)  # standard output is for the results
    os.environ.setdefault("KINETO_LOG_LEVEL", "6")  # or the profiler announces each start and stop
    with contextlib.suppress(EOFError, BrokenPipeError):  # the command has ended
        try:
            runner = Runner(*pipe.recv())
            pipe.send(None)
            while True:
                action, args, kwargs = pipe.recv()
                pipe.send(action(runner, *args, **kwargs))
        except BudgetError as error:
            pipe.send(LimitNotMet(first_line(error)))
        except Exception as error:
            pipe.send(CommandError(f"{type(error).__name__}: {first_line(error)}"))
