from collections.abc import Iterable
from typing import Any

def wait_all(futures: Iterable[Any]) -> list[Any]: ...
