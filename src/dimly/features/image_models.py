"""Pretrained models of images."""

from collections.abc import Sequence
from functools import lru_cache
from pathlib import Path
from typing import Any

import numpy as np

from dimly.arrays import Array
from dimly.errors import DimlyError, shown
from dimly.features.hub import fingerprint_of, model_folder, needing, revision_of, running, settings_in
from dimly.features.pictures import Picture

DEFAULT_IMAGE_MODEL = "facebook/dinov2-small"
# The model's own preprocessing and pooled vector; or a square of the whole image, and its first token.
OWN, SQUARE = "own", "square"
_BATCH, _USUAL_SIDE = 16, 224
_SAFELY: dict[str, Any] = {"trust_remote_code": False, "local_files_only": True}


def side_for(pictures: Sequence[Picture]) -> int:
    """Small images gain nothing from the usual 224 pixels, and half as many are four times as fast."""
    sides = []
    for picture in pictures[:: 1 + len(pictures) // 100]:
        with picture.opened() as image:
            sides.append(max(image.size))
    return _USUAL_SIDE // 2 if np.median(sides or 0) <= _USUAL_SIDE // 2 else _USUAL_SIDE


@lru_cache(maxsize=2)
def _loaded(folder: Path, fingerprint: str) -> Any:
    """The model, and what its file lacked. The same weights are loaded once, whatever their recipe."""
    from transformers import AutoModel

    return AutoModel.from_pretrained(folder, use_safetensors=True, output_loading_info=True, **_SAFELY)


@lru_cache(maxsize=4)
class ImageModel:
    """Only DINOv2 adapts itself to any `side`."""

    def __init__(self, name: str, side: int, revision: str | None = None, recipe: str = OWN) -> None:
        with needing("images", "Reading images"):
            import torch
            import transformers
        folder = model_folder(name, ["*.json", "*.safetensors"], ["*.safetensors", "config.json"], revision)
        self.fingerprint = f"{fingerprint_of(name, folder.glob('*.safetensors'))}-{side}"
        self.revision, self.recipe = revision_of(name, folder), recipe
        transformers.utils.logging.disable_progress_bar()
        transformers.utils.logging.set_verbosity_error()
        self._device = "cuda" if torch.cuda.is_available() else "mps" if torch.backends.mps.is_available() else "cpu"
        with running(name):
            model, loading = _loaded(folder, self.fingerprint)
            self._model, self._colours = model.float().to(self._device).eval(), _colours_in(folder)
            self._side = (
                side if model.config.model_type == "dinov2" else getattr(model.config, "image_size", _USUAL_SIDE)
            )
            self._processor = None
            if recipe == OWN and (folder / "preprocessor_config.json").is_file():
                sizes = _halved(folder) if model.config.model_type == "dinov2" and side < _USUAL_SIDE else {}
                self._processor = transformers.AutoImageProcessor.from_pretrained(folder, **sizes, **_SAFELY)
        # A classifier's checkpoint lacks the pooler, which would then be random.
        self._has_pooler = not any("pooler" in key for key in loading["missing_keys"])
        if absent := [key for key in loading["missing_keys"] if "pooler" not in key and "mask_token" not in key]:
            raise DimlyError(f"The model {shown(name)} lacks weights, such as {shown(min(absent))}. Name another.")

    def _pixels(self, pictures: Sequence[Picture]) -> Any:
        import torch
        from PIL.Image import Resampling

        if self._processor is not None:
            return self._processor([one.in_colour(2 * _USUAL_SIDE) for one in pictures], return_tensors="pt")
        squares = [one.in_colour(self._side).resize((self._side,) * 2, Resampling.BICUBIC) for one in pictures]
        mean, spread = self._colours
        return {"pixel_values": torch.from_numpy((np.array(squares) - mean) / spread).permute(0, 3, 1, 2)}

    def _pooled(self, inputs: dict[str, Any]) -> Any:
        # A model of images and texts, such as CLIP, has a projection of its own.
        output = getattr(self._model, "get_image_features", self._model)(**inputs)
        pooled = getattr(output, "pooler_output", None) if hasattr(output, "keys") else output
        if self.recipe == OWN and self._has_pooler and pooled is not None:
            return pooled.flatten(1)
        if (states := output.last_hidden_state).ndim == 4:
            return states.mean(dim=(2, 3))
        has_first = self.recipe == SQUARE or any("cls_token" in name for name, _ in self._model.named_parameters())
        return states[:, 0] if has_first else states.mean(dim=1)

    def __call__(self, items: Sequence[Picture]) -> Array:
        import torch

        parts = []
        for start in range(0, len(items), _BATCH):
            inputs = {name: one.to(self._device) for name, one in self._pixels(items[start : start + _BATCH]).items()}
            with torch.inference_mode():
                parts.append(self._pooled(inputs).float().cpu().numpy())
        return np.vstack(parts)


def _colours_in(folder: Path) -> list[Array]:
    settings = settings_in(folder / "preprocessor_config.json")
    return [np.float32(255) * np.array(settings.get(key, 0.5), np.float32) for key in ("image_mean", "image_std")]


def _halved(folder: Path) -> dict[str, Any]:
    settings = settings_in(folder / "preprocessor_config.json")
    sizes = {key: settings[key] for key in ("size", "crop_size") if isinstance(settings.get(key), dict)}
    return {key: {edge: pixels // 2 for edge, pixels in own.items()} for key, own in sizes.items()}
