"""STEVE-1 (Lifshitz et al., 2023): agents that follow a sentence, an image or a clip."""

import lazy_loader

# Imports are lazy, so that a command loads only the libraries that it needs. The names are in __init__.pyi.
__getattr__, __dir__, __all__ = lazy_loader.attach_stub(__name__, __file__)
