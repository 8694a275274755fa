"""The files beside a model's weights that its tokenizer, its processor and its users need."""

from fnmatch import fnmatchcase
from pathlib import Path

from fewbits.checkpoints.sources import PICKLES, Source

# These are shell patterns for paths within the model's folder.
TOKENIZER = (
    "tokenizer*", "*_tokenizer.*", "*_tokenizer/*", "*vocab*.json", "*vocab*.txt", "merges.txt",
    "*.model", "*.model.v*", "*.spm", "*.tiktoken", "bpe.codes", "dict.txt", "emoji.json",
    "normalizer.json", "special_tokens_map.json", "added_tokens.json", "tekken.json",
    "word_shape.json", "word_pronunciation.json", "byte_maps.json", "tokenization_*.py",
    "chat_template.jinja", "additional_chat_templates/*",
)  # fmt: skip
PROCESSOR = (
    "*processor_config.json", "*processor/*", "audio_tokenizer_config.json", "chat_template.json",
    "*processing_*.py", "speaker_embeddings_path.json", "speaker_embeddings/*.npy",
    "language_model/*", "alphabet.json",
)  # fmt: skip
_SENTENCE_TRANSFORMERS = (
    "modules.json", "sentence_*_config.json", "config_sentence_transformers.json", "[0-9]_*/*",
)  # fmt: skip
_ALL = *TOKENIZER, *PROCESSOR, *_SENTENCE_TRANSFORMERS
_OTHER_RUNTIMES = "original/*", "onnx/*", "openvino/*", "coreml/*"


def companion_files(source: Source | None) -> dict[str, Path]:
    """Returns the files by their path within the model. A cached hub model's are downloaded."""
    folder = _folder_of(source) if source else None
    if folder is None:
        return {}
    paths = [*folder.glob("*"), *folder.glob("*/*")]
    found = {path.relative_to(folder).as_posix(): path for path in sorted(paths)}
    return {
        name: path
        for name, path in found.items()
        if is_among(name, _ALL) and path.is_file() and not _is_pickle(name)
    }


def is_among(name: str, patterns: tuple[str, ...]) -> bool:
    """Tells whether a path matches a pattern, where no wildcard crosses a folder.

    That rule keeps out the folders of training checkpoints.
    """
    return any(fnmatchcase(name, p) and name.count("/") == p.count("/") for p in patterns)


def _is_pickle(name: str) -> bool:
    # KenLM's files in language_model/ end in .bin too, but are not pickles.
    return name.endswith(PICKLES) and not name.startswith("language_model/")


def _folder_of(source: Source) -> Path | None:
    """Returns the local folder with a model's companion files, or None if there is none."""
    if Path(source).exists() or not isinstance(source, str):
        return Path(source) if Path(source).is_dir() else None
    import huggingface_hub as hub  # It is slow to import.
    from huggingface_hub.errors import HFValidationError
    from huggingface_hub.utils.tqdm import disable_progress_bars

    try:
        if not isinstance(hub.try_to_load_from_cache(source, "config.json"), str):
            return None
    except HFValidationError:
        return None
    unwanted = [*_OTHER_RUNTIMES, *(f"[!l]*{ending}" for ending in PICKLES), "checkpoint-*"]
    with disable_progress_bars():
        return Path(hub.snapshot_download(source, allow_patterns=[*_ALL], ignore_patterns=unwanted))
