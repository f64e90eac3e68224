"""Times commands as a user meets them, each in a process of its own."""

import subprocess
import sys
import time


def output_and_seconds(*command):
    started = time.perf_counter()
    done = subprocess.run(list(map(str, command)), capture_output=True, text=True)
    if done.returncode:  # or a command that failed would be timed as a fast one
        sys.exit(done.stdout + done.stderr)
    return done.stdout, time.perf_counter() - started


def timed(*command):
    return output_and_seconds(*command)[1]


def command_of(words, *arguments):
    return sys.executable, "-m", "snugfit", *words.split(), *arguments


def snugfit(words, *arguments):
    return timed(*command_of(words, *arguments))
