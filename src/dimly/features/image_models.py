"""Images, and the pretrained models that read them."""

import io
import json
import os
import warnings
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from functools import lru_cache
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from dimly import limits
from dimly.arrays import Array
from dimly.errors import RowError, column_of_x
from dimly.features.hub import fingerprint_of, model_folder, needing

DEFAULT_IMAGE_MODEL = "facebook/dinov2-small"
_BATCH = 16


class Picture(NamedTuple):
    """A cell of an image column, which is a path, bytes, `{bytes, path}` or a Pillow image."""

    cell: Any
    column: Any
    row: int

    @property
    def source(self) -> Any:
        return (self.cell.get("bytes") or self.cell.get("path")) if isinstance(self.cell, dict) else self.cell

    def _refusal(self, problem: str) -> RowError:
        path = self.cell.get("path") if isinstance(self.cell, dict) else self.cell
        name = f" {str(path)!r}" if isinstance(path, str | os.PathLike) else ""
        return RowError(
            f"{column_of_x(self.column)}, {{row}}: the image{name} {problem}. Replace it, or leave the cell empty.",
            self.row,
        )

    def content(self) -> bytes:
        if isinstance(source := self.source, bytes):
            return source
        if hasattr(source, "getbands"):
            source.convert("RGB").save(buffer := io.BytesIO(), "PNG", compress_level=1)
            return buffer.getvalue()
        try:
            if Path(source).stat().st_size > limits.IMAGE_BYTES or not Path(source).is_file():
                raise self._refusal(f"is no file of at most {limits.IMAGE_BYTES:,} bytes")
            return Path(source).read_bytes()
        except (OSError, TypeError) as error:
            raise self._refusal(f"cannot be read ({getattr(error, 'strerror', None) or 'it is no path'})") from error

    @contextmanager
    def opened(self) -> Iterator[Any]:
        """Only its header has been read."""
        with needing("images", "Reading images"):
            from PIL import Image
        content = self.content()
        try:
            with warnings.catch_warnings(action="ignore"), Image.open(io.BytesIO(content)) as image:
                if image.width * image.height > limits.IMAGE_PIXELS:
                    raise Image.DecompressionBombError
                yield image
        except Image.DecompressionBombError as error:
            raise self._refusal(f"has more than the limit of {limits.IMAGE_PIXELS:,} pixels") from error
        except (OSError, ValueError, SyntaxError) as error:
            raise self._refusal("is broken, or is no image") from error

    def pixels(self, side: int) -> Array:
        from PIL import Image, ImageOps

        with self.opened() as image:
            image.draft("RGB", (side, side))
            return np.asarray(
                ImageOps.exif_transpose(image).convert("RGB").resize((side, side), Image.Resampling.BICUBIC)
            )

    def thumbnail(self, side: int) -> bytes:
        from PIL import ImageOps

        with self.opened() as image:
            image.thumbnail((side, side))
            ImageOps.exif_transpose(image).convert("RGB").save(buffer := io.BytesIO(), "JPEG", quality=92)
        return buffer.getvalue()


def side_for(pictures: Sequence[Picture]) -> int:
    """Small images gain nothing from the usual 224 pixels, and half as many are four times as fast."""
    sides = []
    for picture in pictures[:: 1 + len(pictures) // 100]:
        with picture.opened() as image:
            sides.append(max(image.size))
    return 112 if np.median(sides or 0) <= 112 else 224


@lru_cache(maxsize=2)
class ImageModel:
    def __init__(self, name: str, side: int) -> None:
        with needing("images", "Reading images"):
            import torch
            import transformers
        folder = model_folder(name, ["*.json", "*.safetensors"], "*.safetensors")
        self.fingerprint = f"{fingerprint_of(name, folder.glob('*.safetensors'))}-{side}"
        transformers.utils.logging.disable_progress_bar()
        model = transformers.AutoModel.from_pretrained(
            folder, trust_remote_code=False, use_safetensors=True, local_files_only=True
        )
        self._device = "cuda" if torch.cuda.is_available() else "mps" if torch.backends.mps.is_available() else "cpu"
        self._model = model.to(self._device).eval()
        settings = folder / "preprocessor_config.json"
        colours = json.loads(settings.read_bytes()) if settings.is_file() else {}
        self._mean, self._spread = (
            np.float32(255) * np.array(colours.get(key, 0.5), np.float32) for key in ("image_mean", "image_std")
        )
        # Only DINOv2 adapts itself to any size.
        self._side = side if model.config.model_type == "dinov2" else getattr(model.config, "image_size", 224)

    def __call__(self, items: Sequence[Picture]) -> Array:
        import torch

        parts = []
        for start in range(0, len(items), _BATCH):
            pixels = (
                np.array([one.pixels(self._side) for one in items[start : start + _BATCH]]) - self._mean
            ) / self._spread
            with torch.inference_mode():
                states = self._model(
                    pixel_values=torch.from_numpy(pixels).permute(0, 3, 1, 2).to(self._device)
                ).last_hidden_state
            # A transformer's first token, or a convolutional network's mean.
            parts.append((states[:, 0] if states.ndim == 3 else states.mean(dim=(2, 3))).float().cpu().numpy())
        return np.vstack(parts)
