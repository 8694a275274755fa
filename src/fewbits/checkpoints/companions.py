"""The files beside a model's weights that its tokenizer, its processor and its users need."""

from fnmatch import fnmatchcase
from pathlib import Path

from fewbits.checkpoints.integrity import MANIFEST, check_folder
from fewbits.checkpoints.sources import PICKLES, Source, downloaded_from_hub, local_folder, on_hub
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


def folder_with(source: Source, *patterns: str) -> Source:
    """Returns what transformers is to read, with a hub model's files that match these patterns.

    transformers is never given a hub id, so it can read from no other commit.
    """
    if (model := on_hub(source)) is None:
        return source
    return model.download_all(lambda name: is_among(name, patterns) and not _is_pickle(name))


def _folder_of(source: Source) -> Path | None:
    """Returns the local folder with a model's companion files, or None if there is none."""
    if model := downloaded_from_hub(source):
        return Path(folder_with(model, *_ALL, MANIFEST, "generation_config.json"))
    return local_folder(source)
