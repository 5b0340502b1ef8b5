"""Shift the clock of a process that has this directory on its PYTHONPATH.

The clock starts `TEST_CLOCK_OFFSET_S` from the real time, and each SIGUSR1 advances it by
`TEST_CLOCK_STEP_S`.
"""

import os
import signal
import time

import time_machine

shifted_clock = time_machine.travel(time.time() + float(os.environ["TEST_CLOCK_OFFSET_S"])).start()
signal.signal(
    signal.SIGUSR1, lambda *_: shifted_clock.shift(float(os.environ["TEST_CLOCK_STEP_S"]))
)
