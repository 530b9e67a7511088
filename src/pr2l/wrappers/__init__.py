"""The encoder as an observation wrapper for Gymnasium, Stable-Baselines3 and TorchRL."""

import lazy_loader

# Each wrapper imports only its own library. The names are in __init__.pyi.
__getattr__, __dir__, __all__ = lazy_loader.attach_stub(__name__, __file__)
