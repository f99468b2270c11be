"""How a pretrained model of text wants to be used, by its own files."""

import re
from dataclasses import dataclass
from pathlib import Path

from dimly.archive import stored
from dimly.errors import DimlyError, shown
from dimly.features.hub import settings_in

_POOLINGS = {"cls": "cls_token", "mean": "mean_tokens", "max": "max_tokens", "lasttoken": "lasttoken"}
_USUAL_LENGTH = 256


@stored("text_recipe")
@dataclass(frozen=True)
class TextRecipe:
    """The defaults are what a saved model without a recipe implies. sentence-transformers needs only the `prompt`.

    `pooling` is "own" for an ONNX graph's own output for the sentence. `length` is a window's tokens.
    """

    prompt: str | None = None
    pooling: str = "mean"
    length: int = _USUAL_LENGTH


def prompt_in(folder: Path, name: str) -> str:
    """The default one, or that for classification; or that for queries, where every text must have one."""
    settings = settings_in(folder / "config_sentence_transformers.json")
    prompts = {key.lower(): text for key, text in (settings.get("prompts") or {}).items() if text}
    needs_one = {"document", "passage"} & prompts.keys()
    for key in (str(settings.get("default_prompt_name")).lower(), "classification", "query" if needs_one else ""):
        if key in prompts:
            return str(prompts[key])
    # The E5 models say so only in their README, which a copy may lack.
    readme = (folder / "README.md").read_text("utf-8", "replace") if (folder / "README.md").is_file() else ""
    origin = f"{Path(name).name} {settings_in(folder / 'config.json').get('_name_or_path')}"
    is_e5 = re.search(r"\be5-(small|base|large)", origin) and "instruct" not in origin
    return "query: " if is_e5 or 'should start with "query: "' in readme else ""


def onnx_recipe(folder: Path, name: str, pools_itself: bool) -> TextRecipe:
    modules = {one["type"].rpartition(".")[2]: one["path"] for one in settings_in(folder / "modules.json")}
    settings = settings_in(folder / modules.get("Pooling", "1_Pooling") / "config.json")
    wanted = [key.removeprefix("pooling_mode_") for key, is_on in settings.items() if is_on is True and "mode" in key]
    poolings = [
        mode for mode, key in _POOLINGS.items() if wanted == [key] or settings.get("pooling_mode") in (mode, [mode])
    ]
    if not pools_itself and ("Dense" in modules or (settings and not poolings)):
        raise DimlyError(f"The model {shown(name)} pools in a way that its ONNX file leaves out. Add its safetensors.")
    most = settings_in(folder / "config.json").get("max_position_embeddings") or _USUAL_LENGTH
    length = settings_in(folder / "sentence_bert_config.json").get("max_seq_length") or min(most, _USUAL_LENGTH)
    return TextRecipe(prompt_in(folder, name), "own" if pools_itself else (poolings or ["mean"])[0], length)
