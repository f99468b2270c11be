"""Embed images with a pretrained model."""

from collections.abc import Sequence
from functools import lru_cache
from pathlib import Path
from typing import Any

import numpy as np

from dimly.arrays import Array
from dimly.errors import DimlyError, short_repr
from dimly.features.hub import (
    fingerprint_of,
    model_folder,
    read_settings,
    reporting_model_errors,
    requires_extra,
    revision_of,
)
from dimly.features.pictures import Picture

DEFAULT_IMAGE_MODEL = "facebook/dinov2-small"
# The recipes. `NATIVE` uses the model's preprocessing and pooled output. `SQUARE` resizes the whole image to a square,
# and uses the first token.
NATIVE, SQUARE = "own", "square"
# The images in a batch, and the usual input size in pixels.
_BATCH_SIZE, _USUAL_SIDE = 16, 224
# Loading options that run no code from the model's folder, and do not use the network.
_SAFE_LOADING: dict[str, Any] = {"trust_remote_code": False, "local_files_only": True}


def choose_image_size(pictures: Sequence[Picture]) -> int:
    """Return the input size in pixels for these images: 112 if a sample's median is no larger, and otherwise 224.

    Small images gain nothing from the usual 224 pixels, and half as many are four times as fast.
    """
    sides = []
    for picture in pictures[:: 1 + len(pictures) // 100]:
        with picture.opened() as image:
            sides.append(max(image.size))
    return _USUAL_SIDE // 2 if np.median(sides or 0) <= _USUAL_SIDE // 2 else _USUAL_SIDE


@lru_cache(maxsize=2)
def _load_model(folder: Path, fingerprint: str) -> Any:
    """Load a transformers model, and return it with the loading report, which lists any missing weights.

    The result is cached, so that recipes share the weights. `fingerprint` only keys that cache.
    """
    from transformers import AutoModel

    return AutoModel.from_pretrained(folder, use_safetensors=True, output_loading_info=True, **_SAFE_LOADING)


@lru_cache(maxsize=4)
class ImageModel:
    """A `Backend` that embeds images with a transformers model.

    `side` is the input size in pixels. Only DINOv2 accepts any size, so other models use their own.
    """

    def __init__(self, name: str, side: int, revision: str | None = None, recipe: str = NATIVE) -> None:
        with requires_extra("images", "Reading images"):
            import torch
            import transformers
        folder = model_folder(name, ["*.json", "*.safetensors"], ["*.safetensors", "config.json"], revision)
        self.fingerprint = f"{fingerprint_of(name, folder.glob('*.safetensors'))}-{side}"
        self.revision, self.recipe = revision_of(name, folder), recipe
        transformers.utils.logging.disable_progress_bar()
        transformers.utils.logging.set_verbosity_error()
        self._device = "cuda" if torch.cuda.is_available() else "mps" if torch.backends.mps.is_available() else "cpu"
        with reporting_model_errors(name):
            model, loading = _load_model(folder, self.fingerprint)
            self._model, self._colour_statistics = (
                model.float().to(self._device).eval(),
                _read_colour_statistics(folder),
            )
            self._side = (
                side if model.config.model_type == "dinov2" else getattr(model.config, "image_size", _USUAL_SIDE)
            )
            self._processor = None
            if recipe == NATIVE and (folder / "preprocessor_config.json").is_file():
                sizes = _halved_sizes(folder) if model.config.model_type == "dinov2" and side < _USUAL_SIDE else {}
                self._processor = transformers.AutoImageProcessor.from_pretrained(folder, **sizes, **_SAFE_LOADING)
        # A classifier's checkpoint lacks the pooler, which would then be random.
        self._has_pooler = not any("pooler" in key for key in loading["missing_keys"])
        if absent := [key for key in loading["missing_keys"] if "pooler" not in key and "mask_token" not in key]:
            raise DimlyError(
                f"The model {short_repr(name)} lacks weights, such as {short_repr(min(absent))}. Name another."
            )

    def _preprocess(self, pictures: Sequence[Picture]) -> Any:
        """Preprocess pictures into the model's input tensors."""
        import torch
        from PIL.Image import Resampling

        if self._processor is not None:
            return self._processor([picture.to_rgb(2 * _USUAL_SIDE) for picture in pictures], return_tensors="pt")
        squares = [picture.to_rgb(self._side).resize((self._side,) * 2, Resampling.BICUBIC) for picture in pictures]
        mean, std = self._colour_statistics
        return {"pixel_values": torch.from_numpy((np.array(squares) - mean) / std).permute(0, 3, 1, 2)}

    def _embed_batch(self, inputs: dict[str, Any]) -> Any:
        """Run the model, and return one embedding for each image.

        That is the model's pooled output if the recipe allows it, or else the class token or the mean of the hidden
        states.
        """
        # A model of images and texts, such as CLIP, has a projection of its own.
        output = getattr(self._model, "get_image_features", self._model)(**inputs)
        pooled = getattr(output, "pooler_output", None) if hasattr(output, "keys") else output
        if self.recipe == NATIVE and self._has_pooler and pooled is not None:
            return pooled.flatten(1)
        if (states := output.last_hidden_state).ndim == 4:
            return states.mean(dim=(2, 3))
        uses_class_token = self.recipe == SQUARE or any(
            "cls_token" in name for name, _ in self._model.named_parameters()
        )
        return states[:, 0] if uses_class_token else states.mean(dim=1)

    def __call__(self, items: Sequence[Picture]) -> Array:
        """Return the pictures' embeddings, in shape (n_items, n_dimensions)."""
        import torch

        parts = []
        for start in range(0, len(items), _BATCH_SIZE):
            inputs = {
                name: tensor.to(self._device)
                for name, tensor in self._preprocess(items[start : start + _BATCH_SIZE]).items()
            }
            with torch.inference_mode():
                parts.append(self._embed_batch(inputs).float().cpu().numpy())
        return np.vstack(parts)


def _read_colour_statistics(folder: Path) -> list[Array]:
    """Return the mean and standard deviation with which a model normalises colours, on a scale of 0 to 255."""
    settings = read_settings(folder / "preprocessor_config.json")
    return [np.float32(255) * np.array(settings.get(key, 0.5), np.float32) for key in ("image_mean", "image_std")]


def _halved_sizes(folder: Path) -> dict[str, Any]:
    """Return the `size` and `crop_size` settings of a model's preprocessor, halved."""
    settings = read_settings(folder / "preprocessor_config.json")
    sizes = {key: settings[key] for key in ("size", "crop_size") if isinstance(settings.get(key), dict)}
    return {key: {edge: pixels // 2 for edge, pixels in edges.items()} for key, edges in sizes.items()}
