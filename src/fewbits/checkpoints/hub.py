"""Models on the hub: what a name means, and downloads that all come from one commit.

Functions import huggingface_hub for themselves, since it is slow to import.
"""

import re
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import NamedTuple, Self

from fewbits.checkpoints import gguf_names
from fewbits.errors import InputError
from fewbits.utils.files import is_inner_path, staged

_NAME = re.compile(
    r"(?:(?:https?://)?(?:hf|huggingface)\.co/)?(?P<repository>\w[\w.-]*(?:/[\w.-]+)?)"
    r"(?:@(?P<revision>[^:]*))?(?::(?P<choice>[^/\\].*?|))?(?(revision)|(?:@(?P<last>[^:]*))?)"
)


class Name(NamedTuple):
    """The parts of `org/repo[@REVISION][:CHOICE]`, whose choice is a GGUF type or a file."""

    repository: str
    revision: str
    choice: str | None

    @property
    def cache(self) -> Path:
        """The repository's folder in the hub's cache, whose layout the hub documents."""
        from huggingface_hub import constants

        root = Path(constants.HF_HUB_CACHE).expanduser().absolute()
        return root / f"models--{self.repository.replace('/', '--')}"


def parse(text: str) -> Name | None:
    """Returns None for a text that cannot name a model on the hub."""
    if not (match := _NAME.fullmatch(text)) or re.search(r"--|\.\.", match["repository"]):
        return None
    revision = next((x for x in match.group("revision", "last") if x is not None), "main")
    is_valid = revision and is_inner_path(revision)
    return Name(match["repository"], revision, match["choice"]) if is_valid else None


class HubModel(str):
    """A name as the user gave it, which also holds the commit and the files that it stood for.

    It is a string so that messages show it, and so that a config's `name_or_path` carries it.
    """

    name: Name
    commit: str
    files: list[str]  # those of the repository or, when offline, those in the cache
    parts: list[str]  # those of the GGUF file that the name chooses, if it chooses one
    is_offline: bool
    _is_noted = False

    def __str__(self) -> Self:
        return self

    @property
    def folder(self) -> Path:
        """The commit's folder in the cache, which holds what has been downloaded so far."""
        return self.name.cache / "snapshots" / self.commit

    @property
    def path(self) -> Path:
        """Where the model's folder or its GGUF file is, once it has been downloaded."""
        return self.folder / self.parts[0] if self.parts else self.folder

    def download(self, file: str) -> Path | None:
        """Returns the path of a file, or None if the commit has no such file."""
        from huggingface_hub import errors, hf_hub_download

        # The cache notes each file that the hub has said it lacks, for use when offline.
        if (self.name.cache / ".no_exist" / self.commit / file).exists():
            return None
        if not (path := self.folder / file).is_file():
            if self.is_offline:
                raise _not_downloaded(f"{file} of {self}")
            try:
                with explained(self, f"{file} of {self}"):
                    hf_hub_download(self.name.repository, file, revision=self.commit)
            except errors.RemoteEntryNotFoundError:
                return None
        self._note_commit()
        return path

    def download_all(self, is_wanted: Callable[[str], bool]) -> Path:
        """Downloads some small files without progress bars, and returns `folder`."""
        from huggingface_hub.utils.tqdm import disable_progress_bars

        with disable_progress_bars():
            for file in filter(is_wanted, self.files):
                self.download(file)
        return self.folder

    def read(self, file: str, start: int, count: int) -> tuple[bytes, int]:
        """Returns up to `count` bytes of a file and its whole size, without keeping anything."""
        import huggingface_hub as hub
        from huggingface_hub import constants, utils

        url = hub.hf_hub_url(self.name.repository, file, revision=self.commit)
        wanted = {"Range": f"bytes={start}-{start + count - 1}", "Accept-Encoding": "identity"}
        request = hub.get_session().stream(
            "GET",
            url,
            headers=utils.build_hf_headers(headers=wanted),  # type: ignore[attr-defined]
            timeout=constants.HF_HUB_DOWNLOAD_TIMEOUT,
            follow_redirects=True,
        )
        with explained(self, f"{file} of {self}"), request as response:
            hub.hf_raise_for_status(response)
            # A proxy may ignore the range, and send the file from its start.
            given = response.headers.get("Content-Range")
            size = int(given.rpartition("/")[2] if given else response.headers["Content-Length"])
            data, skipped = bytearray(), 0 if given else start
            for chunk in response.iter_bytes():
                data += chunk
                if len(data) >= skipped + count:
                    break
        return bytes(data[skipped : skipped + count]), size

    def _note_commit(self) -> None:
        """Records the revision's commit for use when offline, which a download by commit omits."""
        # Only once, so that saving an old model does not undo what a newer load has recorded.
        was_noted, self._is_noted = self._is_noted, True
        if not (was_noted or self.is_offline) and _cached_commit(self.name) != self.commit:
            ref = self.name.cache / "refs" / self.name.revision
            with suppress(OSError):  # A shared cache may be read-only.
                ref.parent.mkdir(parents=True, exist_ok=True)
                with staged(ref, True) as temporary:
                    temporary.write_text(self.commit)


def resolve(text: str) -> HubModel:
    """Finds a name's commit and files with one request, or else in the cache. It downloads nothing.

    Once that request has failed no other is made, since the hub's client would try for half a
    minute at each file that a model might have.
    """
    if (name := parse(text)) is None:
        raise FileNotFoundError(
            f"there is no folder {text}; give a folder, a GGUF file or a hub id, such as "
            "org/repo, org/repo@REVISION or org/repo:Q4_K_M"
        )
    model = HubModel(text)
    model.name, model.is_offline = name, False
    try:
        model.commit, model.files = _ask(text, name)
    except (ConnectionError, PermissionError, _UnknownModelError):
        # A private model is unknown to a user who has logged out, but may be in the cache.
        if (folder := cached_folder(text)) is None:
            raise
        model.commit, model.files, model.is_offline = folder.name, _files_in(folder), True
    model.parts = _chosen_parts(model)
    return model


def _ask(text: str, name: Name) -> tuple[str, list[str]]:
    import huggingface_hub as hub
    from huggingface_hub import constants

    unreached = ConnectionError(
        f"there is no folder {text}, nor is it in the cache, and the hub could not be reached; "
        "check the name, the network connection, and that HF_HUB_OFFLINE is not set"
    )
    if constants.HF_HUB_OFFLINE:  # Even a request that it refuses imports the HTTP library.
        raise unreached
    try:
        with explained(text, text):
            timeout = constants.HF_HUB_ETAG_TIMEOUT
            info = hub.model_info(name.repository, revision=name.revision, timeout=timeout)
    except (ConnectionError, ValueError):  # A network's login page is not JSON.
        raise unreached from None
    files = [each.rfilename for each in info.siblings or ()]
    return str(info.sha), sorted(filter(is_inner_path, files))


def _chosen_parts(model: HubModel) -> list[str]:
    """Returns the parts of the GGUF file that the name chooses, or none for a model's folder."""
    choice, files = model.name.choice, gguf_names.whole_files(model.files)
    if choice is None and (not files or any(x.endswith(".safetensors") for x in model.files)):
        return []
    matches = gguf_names.matching(files, choice) if choice else []
    if len(matches) == 1 and gguf_names.is_complete(files[matches[0]]):
        return files[matches[0]]
    repository, revision, _ = model.name
    base = repository if revision == "main" else f"{repository}@{revision}"
    if len(matches) > 1:
        raise InputError(
            f"{model} matches several files: {', '.join(matches)}; "
            f"name one, as in {base}:{matches[0]}"
        )
    offered = gguf_names.choices(files)
    if model.is_offline and choice:
        others = [] if matches else offered
        raise _not_downloaded(model, [f"{base}:{x}" for x in others] + _at_other_commits(model))
    if matches:
        raise FileNotFoundError(f"the hub lacks some parts of {model}; choose another file")
    if not offered:
        raise FileNotFoundError(f"{base} has no GGUF file of a model; leave out :{choice}")
    cause = f"has no GGUF file for {choice}" if choice else "holds GGUF files"
    raise FileNotFoundError(
        f"{base} {cause}; choose among {', '.join(offered)}, "
        f"as in {base}:{'Q4_K_M' if 'Q4_K_M' in offered else offered[0]}"
    )


def _at_other_commits(model: HubModel) -> list[str]:
    """Names the copies of a GGUF file that were downloaded before its revision moved on."""
    repository, _, choice = model.name
    return [
        f"{repository}@{folder.name}:{choice}"
        for folder in sorted(model.folder.parent.iterdir())
        if folder != model.folder
        and gguf_names.matching(gguf_names.whole_files(_files_in(folder)), choice or "")
    ]


def cached_folder(text: str) -> Path | None:
    """Returns the folder of the revision that was last downloaded, without using the network."""
    if (name := parse(text)) is None:
        return None
    folder = name.cache / "snapshots" / _cached_commit(name)
    return folder if folder.is_dir() else None


def _cached_commit(name: Name) -> str:
    ref = name.cache / "refs" / name.revision
    return ref.read_text().strip() if ref.is_file() else name.revision


def _files_in(folder: Path) -> list[str]:
    return sorted(x.relative_to(folder).as_posix() for x in folder.rglob("*") if x.is_file())


class _UnknownModelError(FileNotFoundError):
    pass


@contextmanager
def explained(text: str, wanted: str) -> Iterator[None]:
    """Turns the errors of a request for `wanted`, which is of the model `text`, into one line."""
    from huggingface_hub import errors

    # The HTTP library depends on the client's version, and its errors' base class is this one.
    broken = errors.HfHubHTTPError.__bases__[0]
    try:
        yield
    except errors.RemoteEntryNotFoundError:
        raise
    except errors.GatedRepoError:
        raise PermissionError(
            f"{text} is gated; accept its terms on the hub, then run `hf auth login`"
        ) from None
    except errors.RevisionNotFoundError:
        raise FileNotFoundError(
            f"the hub has the model of {text}, but no such branch, tag or commit; check the "
            "revision after the @"
        ) from None
    except (errors.HfHubHTTPError, errors.HFValidationError) as error:
        status = error.response.status_code if isinstance(error, errors.HfHubHTTPError) else 0
        if status == 429 or status >= 500:
            raise _not_downloaded(wanted) from None
        # A mirror may not say which of the two it lacks.
        what = "model or revision" if "@" in text else "model"
        raise _UnknownModelError(
            f"there is no folder {text}, and the hub has no such {what}; check the name, or log in"
        ) from None
    except Exception as error:
        if not isinstance(error, (errors.LocalEntryNotFoundError, ConnectionError, broken)):
            raise
        raise _not_downloaded(wanted) from None


def _not_downloaded(wanted: str, others: list[str] | None = None) -> ConnectionError:
    return ConnectionError(
        f"{wanted} is not in the cache, and could not be downloaded from the hub; "
        "check the network connection, and that HF_HUB_OFFLINE is not set"
        + (f", or use what the cache has: {', '.join(others)}" if others else "")
    )
