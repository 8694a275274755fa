"""Images in a prompt, as the rows that a vision tower has made of them."""

from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np

from fewbits.runtime.steps import Array

KEPT_BYTES = 2**28  # of images' rows. Each turn of a conversation sends its images again.
AXES = 3  # of a position: time, height and width
IMAGES_NEED_A_GRAPH = (
    "images need every attention layer of the decoder to run fused, and this one does not; remove "
    "any hook, or call the model's own generate"
)


class Image(NamedTuple):
    """A run of placeholder tokens, whose embeddings are given."""

    start: int
    rows: Array  # [levels, tokens, width]: the embeddings, and what is added after early layers
    key: int  # a negative hash, which stands for each of its tokens in the cache of prefixes
    is_bidirectional: bool = False  # whether its tokens see one another
    # Where positions have several axes: those of its tokens and of the next, from its first one.
    offsets: Array | None = None

    @property
    def end(self) -> int:
        return self.start + int(self.rows.shape[1])


class Prompt(NamedTuple):
    ids: Sequence[int]
    images: Sequence[Image] = ()

    @property
    def image_bytes(self) -> int:
        return sum(image.rows.nbytes for image in self.images)

    def keys(self) -> list[int]:
        """Returns the ids, with each image's key in place of its tokens."""
        keys = [*self.ids]
        for image in self.images:
            keys[image.start : image.end] = [image.key] * (image.end - image.start)
        return keys


def overlaps(images: Sequence[Image], first: int, end: int) -> Iterator[tuple[Image, slice, slice]]:
    """Yields each image among some tokens, the part of it that they hold, and where they do."""
    for image in images:
        if (low := max(first, image.start)) < (high := min(end, image.end)):
            own = slice(low - image.start, high - image.start)
            yield image, own, slice(low - first, high - first)


def positions_of(images: Sequence[Image], first: int, end: int) -> Array:
    """Returns some tokens' positions on each axis. An image takes fewer than it has tokens."""
    positions, shift = np.tile(np.arange(first, end), (AXES, 1)), 0
    for image in images:
        if image.offsets is None:
            continue
        for _, own, rows in overlaps([image], first, end):
            positions[:, rows] = image.start + shift + image.offsets[:, own]
        saved = image.end - image.start - int(image.offsets[0, -1])
        positions[:, max(0, image.end - first) :] -= saved
        shift -= saved
    return positions


class Shown(NamedTuple):
    """One image that has been through the tower, and can now go anywhere in a prompt."""

    token: str  # what a chat template writes for it
    text: str  # what a processor puts in place of that
    prompt: Prompt  # of that text alone


def with_images(ids: list[int], shown: Sequence[Shown]) -> Prompt:
    """Finds each image's tokens in a prompt that holds the text of each in turn."""
    images = list[Image]()
    for *_, (own, runs) in shown:
        for run in runs:
            start = ids.index(own[run.start], images[-1].end if images else 0)
            images.append(run._replace(start=start))
    return Prompt(ids, images)
