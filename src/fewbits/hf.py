"""Import this to let `from_pretrained` and `save_pretrained` handle fewbits models."""

from fewbits.models.hf_quantizer import FewbitsConfig

__all__ = ["FewbitsConfig"]
