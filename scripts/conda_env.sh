# Sourced by the setup scripts. No simulator runs on the Python that pr2l needs, so each gets a conda environment.
# Their arguments are [--without-engine] [PREFIX]; the tests pass the flag.

engine=yes
if [ "${1:-}" = --without-engine ]; then
    engine=
    shift
fi
prefix=$(realpath -m "${1:-.venv-$simulator}")
conda=$(command -v micromamba || command -v mamba || command -v conda) || {
    echo "error: $simulator needs an older Python from conda-forge, so install micromamba, mamba or conda first" >&2
    exit 1
}

create_environment() { "$conda" create --yes --prefix "$prefix" --channel conda-forge "$@" pip; }
install_packages() { "$prefix/bin/python" -m pip install --disable-pip-version-check --root-user-action ignore "$@"; }
