"""Fine-tune a pretrained text encoder and a new classification head on soft labels."""

import math
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import numpy as np

from dimly.arrays import Array
from dimly.errors import DimlyError, short_repr
from dimly.features.hub import model_folder, requires_extra
from dimly.models.transformer import BATCH_ROWS, Network, Texts, best_device, quiet_transformers
from dimly.progress import logger

DEFAULT_ENCODER = "sentence-transformers/all-MiniLM-L6-v2"
EPOCHS, MAX_TUNING_TOKENS = 3, 256
# The minimum number of steps, so that a small table gets past the warm-up; and the warm-up's share of the steps.
_LEAST_STEPS, _WARM_UP = 200, 0.1
# The learning rate at this hidden size. A wider encoder gets less in proportion, which gives BERT its usual 5e-5.
_LEARNING_RATE, _REFERENCE_WIDTH = 1e-4, 384
# The rows and L-BFGS steps for initialising the head. A random head's gradients would damage the pretrained weights.
_HEAD_ROWS, _HEAD_STEPS = 2000, 60
# Rows are sorted by length within runs of this many batches, which saves padding and keeps the batches random.
_SORTED_BATCHES = 16
# The floats that training keeps for each weight, and roughly for each combination of token, layer and hidden unit.
_PER_WEIGHT, _PER_ACTIVATION = 4, 24


def load_pretrained(name: str, labels: Sequence[str], texts: Texts, seed: int) -> Network:
    """Load a pretrained encoder with a new classification head for `labels`.

    Raises DimlyError if the model cannot be fine-tuned on these texts, or would not fit in memory.
    """
    files = ["*.json", "*.txt", "*.model", "*.safetensors"]
    with quiet_transformers() as transformers, _seeded(seed):
        folder = model_folder(name, files, ["*.safetensors", "config.json", "tokenizer.json|vocab.*|*.model"])
        try:
            config = transformers.AutoConfig.from_pretrained(folder, local_files_only=True, trust_remote_code=False)
            _check_memory(name, folder, config, texts)
            network = Network.load(
                folder,
                id2label=dict(enumerate(labels)),
                label2id={label: number for number, label in enumerate(labels)},
                problem_type="single_label_classification",
                ignore_mismatched_sizes=True,
            )
            # Some models number their positions from two.
            positions = getattr(config, "max_position_embeddings", math.inf) - 2
            network.tokenizer.model_max_length = min(network.tokenizer.model_max_length, positions, MAX_TUNING_TOKENS)
            # A trial batch, so that an unsuitable model fails here.
            network.logits([texts[0], tuple("a" for _ in texts[0])])
        except DimlyError:
            raise
        except (OSError, ValueError, TypeError, AttributeError, LookupError, RuntimeError) as error:
            raise DimlyError(
                f"The model {short_repr(name)} cannot be tuned ({str(error).strip().partition(chr(10))[0][:160]}). "
                f"Name a transformer with safetensors weights, such as {DEFAULT_ENCODER}."
            ) from error
    return network


def free_memory() -> int:
    """Return the free memory for fine-tuning, in bytes: that of the CUDA device, or otherwise of the system."""
    import torch

    with requires_extra("tune", "Fine-tuning"):
        import psutil
    return int(torch.cuda.mem_get_info()[0] if best_device().type == "cuda" else psutil.virtual_memory().available)


def _check_memory(name: str, folder: Path, config: Any, texts: Texts) -> None:
    """Raise DimlyError if fine-tuning is estimated to need more memory than is free."""
    from safetensors import safe_open

    n_weights = 0
    for path in folder.glob("*.safetensors"):
        with safe_open(path, "np") as file:
            n_weights += sum(math.prod(file.get_slice(key).get_shape()) for key in file.keys())  # noqa: SIM118
    n_tokens = BATCH_ROWS * min(max(sum(map(len, row)) for row in texts), MAX_TUNING_TOKENS)
    n_activations = n_tokens * config.num_hidden_layers * config.hidden_size
    needed, free = 4 * (_PER_WEIGHT * n_weights + _PER_ACTIVATION * n_activations), free_memory()
    if needed > free:
        raise DimlyError(
            f"Tuning {short_repr(name)} needs about {needed / 1e9:.1f} GB of memory, and {free / 1e9:.1f} GB are free. "
            "Name a smaller model, or fit without tuning."
        )


@contextmanager
def _seeded(seed: int) -> Iterator[None]:
    """Seed PyTorch for a block, and leave the caller's random state as it was."""
    import torch

    with torch.random.fork_rng(device_type=None if best_device().type == "cpu" else best_device().type):
        torch.manual_seed(seed)
        yield


def fine_tune(network: Network, texts: Texts, targets: Array, seed: int) -> None:
    """Fine-tune the network in place: first fit the head alone, and then train it together with the encoder.

    `targets` are soft labels of shape (n_rows, n_classes).
    """
    import torch

    rng = np.random.default_rng(seed)
    try:
        with _seeded(seed):
            rows = rng.permutation(len(texts))[:_HEAD_ROWS]
            _fit_head(network, [texts[row] for row in rows], targets[rows])
            _train(network, network.tokenise(texts), targets, rng)
    except torch.OutOfMemoryError as error:
        raise DimlyError("The tuning ran out of memory. Name a smaller model, or fit without tuning.") from error


def _fit_head(network: Network, texts: Texts, targets: Array) -> None:
    """Initialise the last layer by logistic regression on its inputs, with the encoder frozen."""
    import torch

    head = [module for module in network.model.modules() if isinstance(module, torch.nn.Linear)][-1]
    tokens, inputs = network.tokenise(texts), []
    by_length = np.argsort([len(row["input_ids"]) for row in tokens], kind="stable")
    with torch.no_grad(), head.register_forward_pre_hook(lambda _, arguments: inputs.append(arguments[0].cpu())):
        for rows in np.array_split(by_length, math.ceil(len(texts) / BATCH_ROWS)):
            network.forward([tokens[row] for row in rows])
    if inputs[0].ndim != 2 or head.bias is None:
        # A decoder scores every token, and keeps its random head.
        return
    features, soft_labels = torch.cat(inputs), torch.tensor(targets[by_length], dtype=torch.float32)
    centre = features.mean(dim=0)
    spread = (features - centre).square().mean().sqrt().clamp(min=1e-6)
    weight, bias = (torch.zeros(part.shape, requires_grad=True) for part in (head.weight, head.bias))
    optimiser = torch.optim.LBFGS([weight, bias], max_iter=_HEAD_STEPS, line_search_fn="strong_wolfe")

    def loss() -> Any:
        """Return the penalised mean cross-entropy, and set its gradients for the optimiser."""
        optimiser.zero_grad()
        logits = (features - centre) / spread @ weight.T + bias
        # This L2 penalty is a Gaussian prior under which a logit has a variance of 16.
        penalty = weight.square().sum() * features.shape[1] / 32
        value: Any = (torch.nn.functional.cross_entropy(logits, soft_labels, reduction="sum") + penalty) / len(
            soft_labels
        )
        value.backward()
        return value

    optimiser.step(loss)  # type: ignore[no-untyped-call]
    with torch.no_grad():
        head.weight.copy_(weight / spread)
        head.bias.copy_(bias - weight @ centre / spread)


def _batches(lengths: Array, rng: np.random.Generator) -> list[Array]:
    """Return the shuffled batches of all epochs, each with the indices of rows of similar length."""
    batches: list[Array] = []
    while len(batches) < max(EPOCHS * math.ceil(len(lengths) / BATCH_ROWS), _LEAST_STEPS):
        shuffled, epoch = rng.permutation(len(lengths)), []
        for start in range(0, len(lengths), _SORTED_BATCHES * BATCH_ROWS):
            rows = shuffled[start : start + _SORTED_BATCHES * BATCH_ROWS]
            epoch += np.array_split(rows[np.argsort(lengths[rows], kind="stable")], math.ceil(len(rows) / BATCH_ROWS))
        batches += [epoch[number] for number in rng.permutation(len(epoch))]
    return batches


def _train(network: Network, tokens: list[dict[str, list[int]]], targets: Array, rng: np.random.Generator) -> None:
    """Train all weights except the input embeddings, with AdamW and a linear warm-up and decay."""
    import torch
    from transformers import get_linear_schedule_with_warmup

    model, device = network.model, network.model.device
    model.get_input_embeddings().requires_grad_(False)
    weights = [weight for weight in model.parameters() if weight.requires_grad]
    batches = _batches(np.array([len(row["input_ids"]) for row in tokens]), rng)
    optimiser = torch.optim.AdamW(
        weights, _LEARNING_RATE * min(_REFERENCE_WIDTH / model.config.hidden_size, 1), fused=True
    )
    schedule = get_linear_schedule_with_warmup(optimiser, int(_WARM_UP * len(batches)), len(batches))
    # Half precision is very slow on most processors, and bfloat16 on older cards.
    is_mixed_precision = device.type == "cuda"
    half = torch.bfloat16 if not is_mixed_precision or torch.cuda.is_bf16_supported(False) else torch.float16
    scaler = torch.amp.GradScaler(enabled=is_mixed_precision and half == torch.float16)
    soft_labels = torch.tensor(targets, dtype=torch.float32, device=device)
    # Enable dropout only in the encoder. In the head, it would drown the small differences that the head relies on.
    model.base_model.train()
    for step, rows in enumerate(batches):
        logger.info(f"Tuning: step {step + 1:,} of {len(batches):,}", extra={"done": step, "total": len(batches)})
        with torch.autocast("cuda" if is_mixed_precision else "cpu", half, enabled=is_mixed_precision):
            logits = network.forward([tokens[row] for row in rows])
        loss: Any = scaler.scale(torch.nn.functional.cross_entropy(logits, soft_labels[rows]))
        loss.backward()
        scaler.unscale_(optimiser)
        torch.nn.utils.clip_grad_norm_(weights, 1.0)
        scaler.step(optimiser)
        scaler.update()
        schedule.step()
        optimiser.zero_grad()
    model.eval()
