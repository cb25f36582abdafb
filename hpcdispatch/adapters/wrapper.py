"""A user's function inside another library's way of calling it."""

from collections.abc import Callable
from typing import Any

from hpcdispatch.tasks.function import function_name
from hpcdispatch.tasks.values import Keyed


class Wrapper(Keyed):
    """Calls `run`, but has the name, the parameters and the code of `func`. Part of the run format.

    Keys count `func` and `settings`. The rest of `run` may differ from process to process.
    """

    def __init__(
        self, func: Callable[..., Any], run: Callable[..., Any], settings: object = None
    ) -> None:
        super().__init__((func, settings), run)
        self.func = self.__wrapped__ = func
        self.__name__ = function_name(func)

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        return self.value(*args, **kwargs)  # type: ignore[operator]

    def __reduce__(self) -> tuple[Any, ...]:
        return Wrapper, (self.func, self.value)
