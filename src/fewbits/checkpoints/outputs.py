"""Decides where a model may be saved, and what it replaces there. It loads no torch."""

import filecmp
import os
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress
from pathlib import Path

from fewbits.checkpoints import replacing
from fewbits.checkpoints.documents import CARD, LOSS_HEADING, is_document, is_licence, second_name
from fewbits.checkpoints.integrity import (
    MANIFEST,
    Saved,
    describe_files,
    has_digest,
    is_weight_file,
    own_digest,
    read_manifest,
    write_manifest,
)
from fewbits.checkpoints.local_paths import remove_local_paths
from fewbits.checkpoints.replacing import CONFIG, INDEX, Earlier
from fewbits.checkpoints.sources import is_gguf, parts_of, quantization_of, shard_names
from fewbits.contents.pipeline import MODULES, listed_modules
from fewbits.errors import InputError
from fewbits.utils.digests import digest_of, file_digest
from fewbits.utils.files import (
    WORKING,
    beside,
    finish_files,
    is_taken,
    remove_abandoned,
    require_free,
    scratch_folder,
    set_aside,
    staged,
)
from fewbits.utils.schemas import read_json

EXPORTED_BY = "fewbits_version"  # the config key that marks an exported folder
_WHOLE = "model.safetensors"
# These are for a folder without a manifest. fewbits wrote the settings itself, at most this long
# after the weights. Libraries would take the companions for those of any model beside them.
_SETTINGS, _SAVING_SECONDS = (CONFIG, "generation_config.json", "recipe.toml"), 60
_COMPANIONS = (
    "tokenizer.json", "tokenizer_config.json", "tokenizer.model", "spiece.model", "tekken.json",
    "sentencepiece.bpe.model", "vocab.json", "vocab.txt", "merges.txt", "added_tokens.json",
    "special_tokens_map.json", "chat_template.jinja", "chat_template.json",
    "additional_chat_templates/*.jinja", "processor_config.json", "preprocessor_config.json",
    "video_preprocessor_config.json", MODULES, "sentence_bert_config.json",
    "config_sentence_transformers.json",
)  # fmt: skip


def recipe_file(output: Path, kind: str = "gguf") -> Path:
    """Returns the path of the recipe that is written with a model of this kind."""
    return output.with_suffix(".recipe.toml") if kind == "gguf" else output / "recipe.toml"


def require_replaceable(path: Path, kind: str = "fewbits") -> None:
    """Raises if saving a model of this kind to `path` would destroy anything but an earlier one."""
    if kind == "gguf":
        if path.exists() and not is_gguf(path):
            raise FileExistsError(f"{path} is not a GGUF file, so it will not be replaced")
        return
    replacing.finish_saving(path)
    if is_taken(path) and not _is_ours(path, kind):
        raise FileExistsError(f"{path} is not a fewbits model, so it will not be replaced")


def require_unread(path: Path, source: Path) -> None:
    """Raises if saving to `path` would replace the file `source`, or one of its parts."""
    if path.exists() and source.is_file():
        for part in parts_of(source):
            if part.samefile(path) or part.resolve().is_relative_to(path.resolve()):
                raise InputError(f"{path} holds a file that is being read; choose another name")


def _is_ours(folder: Path, kind: str) -> bool:
    """Tells whether the folder holds a fewbits model or, when exporting, an earlier export."""
    try:
        is_exported = kind != "fewbits" and EXPORTED_BY in read_json(folder / "config.json")
        return is_exported or quantization_of(folder).get("quant_method") == "fewbits"
    except (OSError, InputError):  # Saving again is the remedy for a damaged config.
        return (folder / MANIFEST).is_file()


@contextmanager
def saving(
    path: Path,
    kind: str | None,
    overwrite: bool = True,
    documents: Mapping[str, bytes] | None = None,
) -> Iterator[Path]:
    """Yields an empty folder to write a model in, and then makes that the model at `path`.

    Only the files of an earlier model are replaced, and a kill leaves one model or the other.

    kind: None saves as transformers does: into any folder, and beside what is there already.
    """
    path = path.resolve()
    if kind:
        replacing.finish_saving(path)
        require_free(path, overwrite)
        require_replaceable(path, kind)
    # An existing folder may be a mount point, and a rename cannot cross that.
    outside, inside = beside(path, "saving-"), path / f"{WORKING}saving-"
    remove_abandoned(outside)
    with scratch_folder(inside if path.is_dir() else outside) as staging:
        save = staging / "save"
        (new := save / replacing.NEW).mkdir(parents=True)
        yield new
        remove_local_paths(new)
        for name, data in _beside_the_users(documents or {}, path).items():
            (new / name).write_bytes(data)
        write_manifest(new, files := describe_files(new))
        finish_files(new, replaces=path.exists())
        if not path.exists():
            with suppress(OSError):  # Another save may have come first.
                new.rename(path)
                return
        path.mkdir(exist_ok=True)
        with replacing.exclusively(path):
            require_free(path, overwrite)
            earlier = _earlier_files(path)
            if kind is None:
                files = {k: x for k, x in _manifest(path).items() if not _is_outdated(k)} | files
                earlier = {
                    k: x for k, x in earlier.items() if _is_outdated(k) or (new / k).exists()
                }
            else:
                files = {
                    k: x for k, x in files.items() if k in earlier or not _is_kept(new, path, k)
                }
            write_manifest(new, files)
            replacing.commit(save, path, earlier)


def set_documents(folder: Path, documents: Mapping[str, bytes]) -> None:
    """Replaces the documents of a folder whose weights have been saved."""
    with replacing.exclusively(folder):
        files, named = _manifest(folder), _beside_the_users(documents, folder)
        for name in {*filter(is_document, files), *named}:
            saved = files.pop(name, None)
            if saved and has_digest(folder / name, [saved.xxh3]):
                (folder / name).unlink()
            elif os.path.lexists(folder / name):
                set_aside(folder / name)
        # A kill may leave a listed document missing, but never one that seems to be the user's.
        with staged(folder / MANIFEST, True) as new:
            files |= {name: Saved(len(data), digest_of(data)) for name, data in named.items()}
            write_manifest(new.parent, files)
            (new.parent / MANIFEST).rename(new)
        for name, data in named.items():
            with staged(folder / name, True) as new:
                new.write_bytes(data)


def card_in(folder: Path) -> Path:
    """Returns the path of the card that fewbits wrote in a folder."""
    return folder / (second_name(CARD) if second_name(CARD) in _manifest(folder) else CARD)


def _beside_the_users(documents: Mapping[str, bytes], folder: Path) -> dict[str, bytes]:
    """Names documents so that the user's own README or licence stays where it is."""
    ours, named = _manifest(folder), {}
    for name, data in documents.items():
        if name in ours or not os.path.lexists(path := folder / name):
            named[name] = data
        elif not path.is_file() or path.read_bytes() != data:
            named[second_name(name)] = data
    return named


def _is_kept(new: Path, folder: Path, name: str) -> bool:
    """Tells whether a folder has a file already. Saving a model in place copies the user's too."""
    return (folder / name).is_file() and filecmp.cmp(new / name, folder / name, shallow=False)


def _is_outdated(name: str) -> bool:
    """Tells whether a file cannot stay beside other weights. A licence can, but no report."""
    return is_weight_file(name) or name == INDEX or (is_document(name) and not is_licence(name))


def _manifest(folder: Path) -> dict[str, Saved]:
    """Returns fewbits' files, without a card that the user has replaced by a README of theirs."""
    try:
        files = read_manifest(folder)
    except InputError:
        return {}
    card = folder / CARD
    if CARD in files and card.is_file() and LOSS_HEADING.encode() not in card.read_bytes():
        del files[CARD]
    return files


def _earlier_files(folder: Path) -> Earlier:
    if not (manifest := _manifest(folder)):
        return _unlisted_files(folder)
    listed = {k: None if is_weight_file(k) else [x.xxh3] for k, x in manifest.items()}
    listed |= {k: [] for k in manifest if is_weight_file(k) and _is_foreign_weights(folder / k)}
    # Either of the first two would hide the new weights, even if it is the user's.
    return {_WHOLE: [], INDEX: [], MANIFEST: None, **listed}


def _unlisted_files(folder: Path) -> Earlier:
    """Finds a model's files by their names. Only the weights and the settings are surely ours."""
    weights, patterns = [_WHOLE, INDEX], [*_COMPANIONS, *_SETTINGS]
    with suppress(OSError, InputError):
        weights += shard_names(folder / INDEX)
    paths = [path for pattern in patterns for path in folder.glob(pattern)]
    with suppress(InputError):
        modules = (folder / each.path for each in listed_modules(folder) if each.path)
        paths += [module / name for module in modules for name in (CONFIG, _WHOLE)]
    earlier: dict[str, list[str] | None] = {p.relative_to(folder).as_posix(): [] for p in paths}
    times = [path.stat().st_mtime for name in weights if (path := folder / name).is_file()]
    for name in _SETTINGS:
        if times and (path := folder / name).is_file():
            is_edited = path.stat().st_mtime > max(times) + _SAVING_SECONDS
            earlier[name] = [] if is_edited else [file_digest(path)]
    are_foreign = any(_is_foreign_weights(folder / name) for name in weights if name != INDEX)
    return earlier | {name: [] if are_foreign else None for name in weights}


def _is_foreign_weights(path: Path) -> bool:
    """Tells whether another program may have written a file, as for a fine-tune of an export."""
    with suppress(OSError, InputError):
        if not own_digest(path):
            return quantization_of(path.parent).get("quant_method") != "fewbits"
    return False
