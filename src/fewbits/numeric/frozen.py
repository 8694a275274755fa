"""Frozen values that torch.compile can take as constants, as it cannot a frozen dataclass."""


class Frozen:
    """The base of a dataclass with `unsafe_hash=True`: each field is set once, and nothing else."""

    def __setattr__(self, name: str, value: object) -> None:
        if name in self.__dict__ or name not in getattr(self, "__dataclass_fields__", ()):
            raise AttributeError(f"a {type(self).__name__} cannot be changed")
        self.__dict__[name] = value

    def __delattr__(self, name: str) -> None:
        raise AttributeError(f"a {type(self).__name__} cannot be changed")
