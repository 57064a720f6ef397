"""Puts code of ours around, before or after each call of another library's function."""

import functools
from collections.abc import Callable
from typing import Any


def around(owner: Any, name: str, handle: Callable[..., Any]) -> Callable[[], None]:
    """Replaces a function by `handle`, which gets that function before the arguments. The result undoes this."""
    function = getattr(owner, name)

    @functools.wraps(function)
    def replaced(*args: Any, **kwargs: Any) -> Any:
        return handle(function, *args, **kwargs)

    setattr(owner, name, replaced)
    return functools.partial(setattr, owner, name, function)


def before(owner: Any, name: str, first: Callable[[], object]) -> None:
    """Calls `first` before each call of a function."""

    def preceded(function: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        first()
        return function(*args, **kwargs)

    around(owner, name, preceded)


def after(owner: type, name: str, then: Callable[[Any, Any], object]) -> None:
    """Calls `then` with the instance and the result of each call of a method."""

    def followed(method: Callable[..., Any], instance: object, /, *args: Any, **kwargs: Any) -> Any:
        result = method(instance, *args, **kwargs)
        then(instance, result)
        return result

    around(owner, name, followed)
