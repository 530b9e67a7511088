"""Distills an agent into a small student, and exports agents that need no frozen model to ONNX."""

import lazy_loader

# On demand, so that a command imports only the libraries that it needs. The names are in __init__.pyi.
__getattr__, __dir__, __all__ = lazy_loader.attach_stub(__name__, __file__)
