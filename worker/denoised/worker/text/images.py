"""Reads a chat's images, and gives each its place in the prompt.

This runs in the service, on a thread, so that no step waits while a large photo is decoded. The
engine gets pixels that already have the size that the model takes.
"""

import hashlib
import io
import math
import threading
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext, suppress
from dataclasses import dataclass

from PIL import ExifTags, Image, UnidentifiedImageError
from PIL.ImageFile import ImageFile as OpenedImage

from denoised.protocol.content import ImageUrl
from denoised.protocol.limits import MAX_CHAT_PIXELS, MAX_IMAGE_PIXELS, MAX_IMAGE_SIDE, MAX_IMAGES
from denoised.worker.config.card import ModelCard, VisionSpec
from denoised.worker.errors import JobError
from denoised.worker.messages import PromptImage

_FORMATS = ("JPEG", "PNG", "WEBP", "GIF")
_LOW_DETAIL_TOKENS = 70  # the smallest budget that Gemma was trained with
_START_OF_SCAN, _END_OF_JPEG = b"\xff\xda", b"\xff\xd9"
# Each scan of a progressive JPEG visits all its pixels. Photos have about ten, and a video that
# follows one has those two bytes by chance once in 64 KiB.
_MAX_SCANS = 1000
# What turns an image upright, by its EXIF orientation.
_UPRIGHT = {
    2: Image.Transpose.FLIP_LEFT_RIGHT,
    3: Image.Transpose.ROTATE_180,
    4: Image.Transpose.FLIP_TOP_BOTTOM,
    5: Image.Transpose.TRANSPOSE,
    6: Image.Transpose.ROTATE_270,
    7: Image.Transpose.TRANSVERSE,
    8: Image.Transpose.ROTATE_90,
}
_LARGE_PIXELS = 2**24
_LARGE_DECODE = threading.Lock()  # such an image takes hundreds of megabytes, so one at a time


@dataclass(frozen=True)
class ImageFile:
    """An image whose header has been checked. Its pixels have not been decoded."""

    number: int  # counted from 1 over the chat, for messages
    data: bytes
    stored_size: tuple[int, int]  # width and height, before any rotation
    size: tuple[int, int]  # once resized, and still before any rotation
    tokens: int

    def decode(self, start: int, vision: VisionSpec) -> PromptImage:
        """Decode it for the placeholders that begin at position `start`. Raises JobError."""
        is_large = math.prod(self.stored_size) > _LARGE_PIXELS
        with _LARGE_DECODE if is_large else nullcontext(), _opened(self.data, self.number) as image:
            image.load()
            orientation, rgb = _orientation(image), _as_rgb(image)
            if orientation in _UPRIGHT:
                rgb = rgb.transpose(_UPRIGHT[orientation])
            width, height = reversed(self.size) if orientation in (5, 6, 7, 8) else self.size
            pixels = rgb.resize((width, height), vision.resample).tobytes()
        digest = hashlib.sha256(f"{width}x{height} ".encode() + pixels).digest()
        return PromptImage(start, start + self.tokens, width, height, pixels, digest)


def check_images(images: list[ImageUrl], card: ModelCard) -> list[ImageFile]:
    """Check all that can be told without decoding any pixels. Raises JobError."""
    if not images:
        return []
    if card.vision is None:
        message = (
            f"{card.name} takes no images: it is a text-only model, "
            "or its workers were started with --no-images."
        )
        raise JobError("unsupported", message, "messages")
    if len(images) > MAX_IMAGES:
        message = f"The chat has {len(images)} images; the limit is {MAX_IMAGES}."
        raise JobError("invalid_request", message, "messages")
    files = [_check(image, number, card.vision) for number, image in enumerate(images, 1)]
    if (pixels := sum(math.prod(file.stored_size) for file in files)) > MAX_CHAT_PIXELS:
        message = f"The chat's images have {pixels:,} pixels; the limit is {MAX_CHAT_PIXELS:,}."
        raise JobError("invalid_request", f"{message} Shrink them.", "messages")
    return files


def with_placeholders(
    ids: list[int], files: list[ImageFile], vision: VisionSpec
) -> tuple[list[int], dict[int, ImageFile]]:
    """Replace each image's one token by a placeholder for each of its rows, between two markers.

    Also returns the files, by the position of their first placeholder. `ids` may be only the end
    of a chat, and then hold only its last images.
    """
    remaining = iter(files[len(files) - ids.count(vision.image_id) :])
    expanded: list[int] = []
    placed = {}
    for token in ids:
        if token == vision.image_id:
            placed[len(expanded) + 1] = file = next(remaining)
            expanded += [vision.begin_id, *[token] * file.tokens, vision.end_id]
        else:
            expanded.append(token)
    return expanded, placed


def grid_of(width: int, height: int, cell: int, budget: int) -> tuple[int, int]:
    """The columns and rows of tokens, each `cell` pixels square, that an image is resized to.

    They keep its shape as well as `budget` tokens can, exactly as transformers' processor does.
    """
    scale = math.sqrt(budget * cell**2 / (width * height))
    columns, rows = (math.floor(scale * side / cell) for side in (width, height))
    if min(columns, rows) == 0:  # a strip that is thinner than one token
        length = min(max(width, height) // min(width, height), budget)
        return (length, 1) if width > height else (1, length)
    return columns, rows


def _check(given: ImageUrl, number: int, vision: VisionSpec) -> ImageFile:
    with _opened(given.url, number) as image:
        width, height = image.size
        if width * height > MAX_IMAGE_PIXELS:
            raise _too_large(number)
        if max(width, height) > MAX_IMAGE_SIDE:
            raise _refusal(number, f"has a side of over {MAX_IMAGE_SIDE:,} pixels, the limit")
        # Opening a JPEG stops where its pixels begin, which is after any thumbnail's end marker.
        if image.format in ("JPEG", "MPO") and image.fp:
            if given.url.find(_END_OF_JPEG, image.fp.tell()) < 0:
                raise OSError("the file is cut short")
            if given.url.count(_START_OF_SCAN, image.fp.tell()) >= _MAX_SCANS:
                raise _refusal(number, f"is a JPEG of over {_MAX_SCANS:,} scans, the limit")
        image.verify()  # a PNG's checksums
    budget = min(vision.tokens, _LOW_DETAIL_TOKENS) if given.detail == "low" else vision.tokens
    columns, rows = grid_of(width, height, vision.cell, budget)
    size = columns * vision.cell, rows * vision.cell
    return ImageFile(number, given.url, (width, height), size, columns * rows)


@contextmanager
def _opened(data: bytes, number: int) -> Iterator[OpenedImage]:
    """Open an image's header, and turn any fault in reading the image into a JobError."""
    try:
        with Image.open(io.BytesIO(data), formats=_FORMATS) as image:
            yield image
    except (JobError, MemoryError):
        raise
    except (Image.DecompressionBombError, Image.DecompressionBombWarning):
        raise _too_large(number) from None
    except UnidentifiedImageError:
        problem = (
            "is damaged, or is no JPEG, PNG, WebP or GIF. Convert any other kind, such as HEIC"
        )
        raise _refusal(number, problem) from None
    except Exception as error:  # Pillow's readers raise many types, even SyntaxError
        raise _refusal(number, f"is damaged: {error!s:.100}") from None


def _orientation(image: Image.Image) -> int:
    """An image's EXIF orientation. Faults in the rest of its EXIF data do not matter.

    `ImageOps.exif_transpose` writes all of that data anew, and so fails on any odd value.
    """
    with suppress(Exception):  # as in `_opened`
        return int(image.getexif().get(ExifTags.Base.Orientation, 1))
    return 1


def _as_rgb(image: Image.Image) -> Image.Image:
    if image.mode == "I;16":  # `convert` would clip its values, and not scale them
        image = image.point(lambda value: value / 257)
    if image.has_transparency_data:  # over white, as in transformers
        white = Image.new("RGBA", image.size, "white")
        image = Image.alpha_composite(white, image.convert("RGBA"))
    return image if image.mode == "RGB" else image.convert("RGB")


def _too_large(number: int) -> JobError:
    return _refusal(number, f"has more than {MAX_IMAGE_PIXELS:,} pixels, the limit. Shrink it")


def _refusal(number: int, problem: str) -> JobError:
    return JobError("invalid_request", f"Image {number} {problem}.", "messages")
