"""Finds the derived store that matches the current settings and source code, or names a new one."""

import inspect
import json
import logging
import sys
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any

import xxhash

from pr2l.data.stores.base import Store
from pr2l.encoders import Encoder
from pr2l.errors import InputError
from pr2l.runtime.ranks import Ranks
from pr2l.runtime.source_digests import SourceDigests

# The subdirectory of a named store that holds its rebuilds for edited source code.
REVISIONS_DIRECTORY = "revisions"

log = logging.getLogger(__name__)


def _compute_store_name(settings: Mapping[str, Any], digests: Sequence[str]) -> str:
    key = json.dumps(settings, sort_keys=True) + "".join(digests)
    return xxhash.xxh3_64_hexdigest(key.encode())


def _get_version_1_name(settings: Mapping[str, Any], encoder: Encoder) -> str:
    """Return the name of a store without source digests: it covers the bytes of the encoder's class files."""
    digests = []
    for base in type(encoder).__mro__:
        if base.__module__.partition(".")[0] not in ("pr2l", *sys.stdlib_module_names):
            with suppress(OSError, TypeError):
                digests.append(xxhash.xxh3_128_hexdigest(Path(inspect.getfile(base)).read_bytes()))
    # An encoder of pr2l whose output has changed since then declares a version under such a key.
    digests += [version for name, version in encoder.source_digests.items() if name.startswith("pr2l.")]
    return _compute_store_name(settings, digests)


def list_stores[S: Store](store_class: type[S], parent: Path, settings: Mapping[str, Any]) -> Iterator[S]:
    """Yield the readable stores in the directory `parent` that were initialized with `settings`."""
    for plan_path in sorted(parent.glob("*/plan.json")):
        store = store_class(plan_path.parent)
        with suppress(InputError):
            if not store.compare_settings(settings):
                yield store


def list_encoded_stores[S: Store](
    store_class: type[S], parent: Path, settings: Mapping[str, Any], encoder: Encoder
) -> list[S]:
    """Return the stores of `list_stores`, except those without digests that other class files produced."""
    name = _get_version_1_name(settings, encoder)
    return [
        store
        for store in list_stores(store_class, parent, settings)
        if "source_digests" in store.plan or store.directory.name.startswith(name)
    ]


def select_store[S: Store](
    candidates: Sequence[S],
    digests: SourceDigests,
    create_store: Callable[[], S],
    ranks: Ranks,
) -> S:
    """Return the candidate that the code with `digests` produced, or else the result of `create_store`.

    Every rank gets the choice of rank 0.
    """
    for candidate in candidates:
        candidate.source_digests = digests
    compatible = [candidate for candidate in candidates if candidate.compare_source().is_compatible]
    store = max(compatible, key=lambda candidate: candidate.is_finished) if compatible else create_store()
    store_class = type(store)
    store = store_class(ranks.gather(store.directory)[0])
    store.source_digests = digests
    if not ranks.is_global_zero:
        return store
    store.record_source()
    outdated = [
        candidate for candidate in candidates if candidate.is_finished and candidate not in compatible
    ]
    if outdated and not store.is_finished:
        closest = min(outdated, key=lambda candidate: len(candidate.compare_source().changed_modules))
        change = closest.compare_source()
        log.info(
            f"The {store.kind} in {closest.directory} are outdated ({change.format_modules()}), so they are "
            f"rebuilt in {store.directory}. If the edit does not affect them, stop and repeat the command "
            f"with {change.format_assignment()} in its environment."
        )
    return store


def create_unused_store[S: Store](
    store_class: type[S], parent: Path, settings: Mapping[str, Any], digests: SourceDigests, suffix: str = ""
) -> S:
    """Return a store in `parent` whose name follows from its inputs, so that concurrent runs share it."""
    name = _compute_store_name(settings, list(digests.values()))
    while True:
        store = store_class(parent / f"{name}{suffix}")
        store.source_digests = digests
        # The name is taken if an edit was accepted for its store, or if the plan is corrupt.
        with suppress(InputError):
            if not store.is_initialized or store.compare_source().is_compatible:
                return store
        name = _compute_store_name(settings, [name])
