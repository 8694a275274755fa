"""The table of vision-language models whose images the engine takes."""

from typing import Any, NamedTuple


class Vision(NamedTuple):
    """What a model does with images, beside putting their rows among the embeddings."""

    bidirectional: tuple[str, ...] = ()  # the types of layer in which an image sees all of itself
    switch: str | None = None  # a setting of the text config that must be "vision" for that
    has_deepstack: bool = False  # whether the tower's early features are added after early layers

    def is_bidirectional(self, config: Any) -> bool:
        is_on = not self.switch or getattr(config.get_text_config(), self.switch) == "vision"
        return bool(self.bidirectional) and is_on


# By the model type of the whole model.
VISION_MODELS = {
    **dict.fromkeys(("idefics3", "smolvlm", "llava", "qwen3_5", "qwen3_5_moe"), Vision()),
    **dict.fromkeys(("qwen3_vl", "qwen3_vl_moe"), Vision(has_deepstack=True)),
    "gemma3": Vision(("full_attention", "sliding_attention")),
    "gemma4": Vision(("sliding_attention",), "use_bidirectional_attention"),
}


def vision_of(config: Any) -> Vision | None:
    has_tower = getattr(config, "vision_config", None) is not None
    return VISION_MODELS.get(config.model_type) if has_tower else None
