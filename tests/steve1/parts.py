"""A version 1 sample in `tests/formats/v1` names its embedder as `tests.steve1.parts.MeanColour`."""

from tests.support.steve1_runs import MeanColor


class MeanColour(MeanColor):
    """A subclass rather than an alias, because the stored fingerprint contains the class's name."""
