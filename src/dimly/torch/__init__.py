"""Train any PyTorch network on weak labels, with dimly's objective as the loss."""

from dimly.errors import needs_extra

try:
    import array_api_compat as _array_api_compat  # noqa: F401
    import torch as _torch  # noqa: F401
except ImportError as error:
    raise ImportError(needs_extra("dimly.torch", "torch")) from error

from dimly.torch.loss import WeakLoss
from dimly.torch.sampler import GroupSampler

__all__ = ["GroupSampler", "WeakLoss"]
