"""Where a model came from and on what terms, as its model card and its GGUF keys give that."""

from dataclasses import dataclass

HUB = "https://huggingface.co/"


@dataclass(frozen=True)
class Provenance:
    """It is published with the model, so no field may hold anything of a local path."""

    name: str = ""
    base_model: str | None = None  # the original's id on the hub
    revision: str | None = None  # its commit there
    license: str | None = None
    license_name: str | None = None
    license_link: str | None = None
    language: tuple[str, ...] = ()
    pipeline_tag: str | None = None
    command: str | None = None  # the one that made this model, with a placeholder for each path
