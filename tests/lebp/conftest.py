import tarfile

import pytest


@pytest.fixture(scope="session")
def real_alfred(public_data, tmp_path_factory):
    """A directory that contains ALFRED's `valid_unseen` split and its layouts."""
    directory = tmp_path_factory.mktemp("alfred")
    for name in ("valid_unseen", "splits_and_layouts"):
        with tarfile.open(public_data(f"alfred/{name}.tar.xz")) as archive:
            archive.extractall(directory, filter="data")
    return str(directory)
