"""Downloads files from the Hugging Face Hub."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path

from huggingface_hub import constants, hf_hub_download, snapshot_download
from huggingface_hub.errors import GatedRepoError, HFValidationError

from pr2l.errors import InputError

_MAX_ETAG_TIMEOUT_SECONDS = 86_400

# A timeout of years, which a mirror of the Hub may set, overflows in the Hub's HTTP client.
constants.HF_HUB_ETAG_TIMEOUT = min(constants.HF_HUB_ETAG_TIMEOUT, _MAX_ETAG_TIMEOUT_SECONDS)


@contextmanager
def _wrap_hub_errors(kind: str, repository: str, revision: str | None, content: str) -> Iterator[None]:
    """Convert a failure to download `content` of a model or data set to `InputError`."""
    try:
        yield
    except GatedRepoError as error:
        raise InputError(
            f"the {kind} {repository!r} is gated: accept its terms, then run `hf auth login`"
        ) from error
    except (OSError, HFValidationError) as error:
        description = f"{repository!r} at revision {revision!r}" if revision else repr(repository)
        reason = getattr(error, "strerror", None) or type(error).__name__
        raise InputError(
            f"cannot find the {kind} {description}: it is not a directory, and the Hugging Face Hub "
            f"does not have its {content} or cannot be reached ({reason})"
        ) from error


def download_hub_file(repository: str, file_name: str, revision: str | None) -> Path:
    """Return the path of a repository's file in the Hub's cache, and download it if it is not there."""
    with _wrap_hub_errors("model", repository, revision, file_name):
        return Path(hf_hub_download(repository, file_name, revision=revision))


def download_hub_dataset(
    repository: str, revision: str | None, patterns: Sequence[str], cache_directory: Path | None
) -> Path:
    """Return a data set's snapshot directory, after downloading its missing files that match `patterns`."""
    with _wrap_hub_errors("data set", repository, revision, "files"):
        directory = snapshot_download(
            repository,
            repo_type="dataset",
            revision=revision,
            allow_patterns=list(patterns),
            cache_dir=cache_directory,
        )
    return Path(directory)
