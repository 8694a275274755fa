# The compiled core checks its own arguments (csrc/bindings/); only this package calls it.
from typing import Any

def __getattr__(name: str) -> Any: ...
