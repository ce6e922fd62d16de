"""What work costs, in a unit that does not depend on the machine's load."""

import sys
from itertools import count


def count_calls(work):
    """Each call and return of a function counts, whether it is written in Python or in C."""
    events = count()
    sys.setprofile(lambda *event: next(events))
    try:
        work()
    finally:
        sys.setprofile(None)
    return next(events)
