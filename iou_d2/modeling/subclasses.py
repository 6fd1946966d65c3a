"""Our slots on a user's own subclass of a Detectron2 class."""

from functools import cache

from detectron2.utils.registry import locate


def overridden(own: type, stock: type, *names: str) -> list[str]:
    """Those of the named methods that `own` does not inherit from `stock`."""

    def function(owner: type, name: str) -> object:
        method = getattr(owner, name, None)
        return getattr(method, "__func__", method)

    return [name for name in names if function(own, name) is not function(stock, name)]


@cache
def with_slots(own: type, ours: str) -> type:
    """A class that runs `own`'s code first, and ours where that calls on its stock base."""
    return type(own.__name__, (own, locate(ours)), {"__module__": own.__module__})
