"""The files beside a model's weights that its tokenizer, its processor and its users need."""

from fnmatch import fnmatchcase
from pathlib import Path

from fewbits.checkpoints.integrity import MANIFEST, check_folder
from fewbits.checkpoints.sources import PICKLES, Source, local_folder
from fewbits.utils.files import BACKUP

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
_ALL = *TOKENIZER, *PROCESSOR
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
        if is_among(name, _ALL)
        and path.is_file()
        and not (_is_pickle(name) or name.endswith(BACKUP))
    }


def check_companions(source: Source) -> None:
    """Raises if any but the weights are damaged, among the files of a model that fewbits saved."""
    if folder := _folder_of(source):
        check_folder(folder)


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
    if (folder := local_folder(source)) is None or Path(source).exists():
        return folder
    import huggingface_hub as hub  # It is slow to import.
    from huggingface_hub.utils.tqdm import disable_progress_bars

    wanted = [*_ALL, MANIFEST, "generation_config.json"]
    unwanted = [*_OTHER_RUNTIMES, *(f"[!l]*{ending}" for ending in PICKLES), "checkpoint-*"]
    with disable_progress_bars():
        return Path(
            hub.snapshot_download(str(source), allow_patterns=wanted, ignore_patterns=unwanted)
        )
