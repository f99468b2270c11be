"""dimly: one classifier for any mix of imperfect labels.

It implements *Degrees of supervision*, by Darío García-García and Robert C. Williamson (2011).
Names are imported on first use, so that the command line starts at once.
"""

import lazy_loader

# `__init__.pyi` lists the public names and the modules that define them.
__getattr__, _, _names = lazy_loader.attach_stub(__name__, __file__)
__all__ = [name for name in _names if name not in ("distributed", "files", "losses", "torch", "__version__")]


def __dir__() -> list[str]:
    return sorted([*__all__, "files", "losses", "__version__"])
