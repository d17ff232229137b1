"""What every object that holds memory, threads or a process has in common."""

from abc import ABC, abstractmethod
from typing import Self


class Closable(ABC):
    """Closes on leaving a ``with`` block."""

    @abstractmethod
    def close(self) -> None: ...

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()
