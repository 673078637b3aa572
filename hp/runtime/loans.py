"""Lending a sharded tensor to a trace, in which it has a value without data. Other threads go on using it."""

import dataclasses
import threading
from typing import Any

from hp.compat import private
from hp.runtime.value import Value

_lock = threading.Lock()


@dataclasses.dataclass
class _Loan:
    value: Value
    borrowers: set[int]


def lend(x: Any, tracer: Any) -> None:
    """From now on `x._value` is what the reading thread's tracer has captured for it, or else the real value."""
    with _lock:
        if "_loan" not in vars(x):
            x._loan = _Loan(x._value, set())
            del x._value
        x._loan.borrowers.add(id(tracer))


def real_value(x: Any) -> Value:
    """Of one that is lent."""
    return x._loan.value


def give_back(x: Any, tracer: Any) -> None:
    with _lock:
        if loan := vars(x).get("_loan"):
            loan.borrowers.discard(id(tracer))
            if not loan.borrowers:
                newer = vars(x).get("_value")  # `.data` was assigned meanwhile, in the trace or by another thread
                x._value = newer if newer and not isinstance(newer.shards[0], private.FakeTensor) else loan.value
                del x._loan
