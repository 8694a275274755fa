"""Import this to let `from_pretrained` and `save_pretrained` handle fewbits models."""

from fewbits.models.plugin import FewbitsConfig

__all__ = ["FewbitsConfig"]
