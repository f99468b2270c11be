"""Read a pretrained text model's prompt, pooling mode and maximum length from its files."""

import re
from dataclasses import dataclass
from pathlib import Path

from dimly.archive import stored
from dimly.errors import DimlyError, short_repr
from dimly.features.hub import read_settings

# The supported pooling modes, each with the suffix of its `pooling_mode_` flag in sentence-transformers' settings.
_POOLINGS = {"cls": "cls_token", "mean": "mean_tokens", "max": "max_tokens", "lasttoken": "lasttoken"}
# The tokens in a window, unless the model says otherwise.
_USUAL_LENGTH = 256


@stored("text_recipe")
@dataclass(frozen=True)
class TextRecipe:
    """The settings with which a pretrained model embeds a text.

    `prompt` is put before each text, and is all that sentence-transformers needs. `pooling` is the pooling mode, or
    "own" if the ONNX graph outputs a sentence embedding. `length` is the number of tokens in a window. The defaults
    apply to saved models that stored no recipe.
    """

    prompt: str | None = None
    pooling: str = "mean"
    length: int = _USUAL_LENGTH


def read_prompt(folder: Path, name: str) -> str:
    """Return the prompt that a model expects before each text, or "" for none.

    That is its default prompt, or its prompt for classification, or else its prompt for queries if it needs a prompt on
    every text.
    """
    settings = read_settings(folder / "config_sentence_transformers.json")
    prompts = {key.lower(): text for key, text in (settings.get("prompts") or {}).items() if text}
    needs_prompt = {"document", "passage"} & prompts.keys()
    for key in (str(settings.get("default_prompt_name")).lower(), "classification", "query" if needs_prompt else ""):
        if key in prompts:
            return str(prompts[key])
    # The E5 models give their prompt only in their README, which a copy may lack, so their name is checked too.
    readme = (folder / "README.md").read_text("utf-8", "replace") if (folder / "README.md").is_file() else ""
    origin = f"{Path(name).name} {read_settings(folder / 'config.json').get('_name_or_path')}"
    is_e5 = re.search(r"\be5-(small|base|large)", origin) and "instruct" not in origin
    return "query: " if is_e5 or 'should start with "query: "' in readme else ""


def onnx_recipe(folder: Path, name: str, pools_itself: bool) -> TextRecipe:
    """Read the recipe of an ONNX model from its sentence-transformers configuration files.

    `pools_itself` means that the graph outputs a sentence embedding. Otherwise, a dense layer or an unknown pooling
    mode raises DimlyError.
    """
    modules = {module["type"].rpartition(".")[2]: module["path"] for module in read_settings(folder / "modules.json")}
    settings = read_settings(folder / modules.get("Pooling", "1_Pooling") / "config.json")
    enabled_modes = [
        key.removeprefix("pooling_mode_") for key, is_on in settings.items() if is_on is True and "mode" in key
    ]
    poolings = [
        mode
        for mode, key in _POOLINGS.items()
        if enabled_modes == [key] or settings.get("pooling_mode") in (mode, [mode])
    ]
    if not pools_itself and ("Dense" in modules or (settings and not poolings)):
        raise DimlyError(
            f"The model {short_repr(name)} pools in a way that its ONNX file leaves out. Add its safetensors."
        )
    max_positions = read_settings(folder / "config.json").get("max_position_embeddings") or _USUAL_LENGTH
    length = read_settings(folder / "sentence_bert_config.json").get("max_seq_length") or min(
        max_positions, _USUAL_LENGTH
    )
    return TextRecipe(read_prompt(folder, name), "own" if pools_itself else (poolings or ["mean"])[0], length)
