"""The base of hp's values."""

import weakref
from typing import Any, Self

_instances: "weakref.WeakValueDictionary[Any, Any]" = weakref.WeakValueDictionary()


class Frozen:
    """Immutable and interned: equal values are one object, so comparing and hashing cost nothing.

    Not dataclasses, because trees look inside those.
    """

    @classmethod
    def _intern(cls, **fields: Any) -> Self:
        key = (cls, *fields.values())
        self = _instances.get(key)
        if self is None:
            self = object.__new__(cls)
            vars(self).update(fields)
            self = _instances.setdefault(key, self)
        return self

    def __setattr__(self, name: str, value: Any) -> None:
        raise AttributeError(f"a {type(self).__name__} is immutable: make a new one")

    def __delattr__(self, name: str) -> None:
        raise AttributeError(f"a {type(self).__name__} is immutable: make a new one")
