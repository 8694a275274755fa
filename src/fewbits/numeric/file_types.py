"""llama.cpp's file types: its presets that mix GGUF's tensor types. Each can stand for a size."""

# These go roughly from the smallest to the largest.
FILE_TYPES = (
    *("IQ1_S", "IQ1_M", "IQ2_XXS", "IQ2_XS", "IQ2_S", "IQ2_M", "Q2_K_S", "Q2_K"),
    *("IQ3_XXS", "IQ3_XS", "Q3_K_S", "IQ3_S", "IQ3_M", "Q3_K_M", "Q3_K_L"),
    *("IQ4_XS", "Q4_0", "IQ4_NL", "Q4_K_S", "Q4_K_M", "Q4_1"),
    *("Q5_K_S", "Q5_0", "Q5_K_M", "Q5_1", "Q6_K", "Q8_0"),
)
_ALIASES = {"Q3_K": "Q3_K_M", "Q4_K": "Q4_K_M", "Q5_K": "Q5_K_M"}


def file_type_named(text: str) -> str | None:
    """Returns the one of `FILE_TYPES` that `text` names in any letter case, or None."""
    name = text.strip().upper()
    return name if name in FILE_TYPES else _ALIASES.get(name)
