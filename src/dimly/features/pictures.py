"""Load the image in a table's cell as a person would see it: upright, in RGB, and on a visible background."""

import io
import os
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from dimly import limits
from dimly.errors import RowError, column_of_x
from dimly.features.hub import requires_extra

# A transparent image whose visible pixels are brighter than this on average, out of 255, gets a black background.
_NEARLY_WHITE = 230


class Picture(NamedTuple):
    """A cell of an image column, with its column and row for error messages.

    The cell is a path, bytes, `{bytes, path}` or a Pillow image.
    """

    cell: Any
    column: Any
    row: int

    @property
    def source(self) -> Any:
        """The cell's path, bytes or Pillow image. Of `{bytes, path}`, the bytes are preferred."""
        return (self.cell.get("bytes") or self.cell.get("path")) if isinstance(self.cell, dict) else self.cell

    def _error(self, problem: str) -> RowError:
        """Return a RowError that names the image and its `problem`."""
        path = self.cell.get("path") if isinstance(self.cell, dict) else self.cell
        name = f" {str(path)!r}" if isinstance(path, str | os.PathLike) else ""
        return RowError(
            f"{column_of_x(self.column)}, {{row}}: the image{name} {problem}. Replace it, or leave the cell empty.",
            self.row,
        )

    def content(self) -> bytes:
        """Return the bytes of the image file. A Pillow image is turned upright and encoded as PNG."""
        if isinstance(source := self.source, bytes):
            return source
        if hasattr(source, "getbands"):
            from PIL import ImageOps

            _as_rgb(ImageOps.exif_transpose(source)).save(buffer := io.BytesIO(), "PNG", compress_level=1)
            return buffer.getvalue()
        try:
            if Path(source).stat().st_size > limits.IMAGE_BYTES or not Path(source).is_file():
                raise self._error(f"is not a file of at most {limits.IMAGE_BYTES:,} bytes")
            return Path(source).read_bytes()
        except (OSError, TypeError) as error:
            raise self._error(f"cannot be read ({getattr(error, 'strerror', None) or 'it is not a path'})") from error

    @contextmanager
    def opened(self) -> Iterator[Any]:
        """Yield the Pillow image with only its header read, and raise RowError if it is too large or broken."""
        with requires_extra("images", "Reading images"):
            from PIL import Image
        content = self.content()
        try:
            with warnings.catch_warnings(action="ignore"), Image.open(io.BytesIO(content)) as image:
                if image.width * image.height > limits.IMAGE_PIXELS:
                    raise Image.DecompressionBombError
                yield image
        except Image.DecompressionBombError as error:
            raise self._error(f"has more than the limit of {limits.IMAGE_PIXELS:,} pixels") from error
        except (OSError, ValueError, SyntaxError) as error:
            raise self._error("is broken, or is not an image") from error

    def to_rgb(self, side: int | None = None) -> Any:
        """Return the image in RGB, rotated upright by its EXIF data.

        With `side`, a large JPEG may be decoded at a lower resolution, of at least that many pixels a side.
        """
        from PIL import ImageOps

        with self.opened() as image:
            image.draft("RGB", (side, side) if side else None)
            return _as_rgb(ImageOps.exif_transpose(image))

    def thumbnail(self, side: int) -> bytes:
        """Return the image as a JPEG of at most `side` pixels a side."""
        (image := self.to_rgb(side)).thumbnail((side, side))
        image.save(buffer := io.BytesIO(), "JPEG", quality=92)
        return buffer.getvalue()


def _as_rgb(image: Any) -> Any:
    """Convert an image to RGB, rescaling values of more than 8 bits and putting transparency on a background.

    Pillow's `convert` would clip such values, and drop the transparency.
    """
    from PIL import Image

    if image.mode.startswith(("I", "F")):
        values = np.nan_to_num(np.asarray(image, dtype=float))
        # Cameras and scanners use any part of the range.
        span = values.max() - (lowest := min(values.min(), 0))
        image = Image.fromarray(np.rint(255 * (values - lowest) / (span or 1)).astype(np.uint8))
    if not image.has_transparency_data:
        return image.convert("RGB")
    grey, opacity = np.asarray((image := image.convert("RGBA")).convert("LA"), dtype=float).transpose(2, 0, 1)
    # A white drawing would vanish on white.
    is_white = np.sum(grey * opacity) > _NEARLY_WHITE * opacity.sum()
    return Image.alpha_composite(Image.new("RGBA", image.size, "black" if is_white else "white"), image).convert("RGB")
