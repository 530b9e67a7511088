"""LEBP (Language Expectation & Binding Policy): from household instructions to a plan, then to actions.

`language` predicts the plan, `perception` predicts depth and segmentation, `mapping` accumulates them into a
map, and `control` executes the plan on that map. `actor` connects them, and `evaluation` scores the result.
"""

import lazy_loader

# Imports are lazy, so that a command loads only the libraries that it needs. The names are in __init__.pyi.
__getattr__, __dir__, __all__ = lazy_loader.attach_stub(__name__, __file__)
