#!/bin/sh
# Creates .venv-alfred, the interpreter that configs/lebp/thor.yaml names. The client fetches Unity when it first starts.
set -eu
simulator=alfred
. "$(dirname "$0")/conda_env.sh"

create_environment python=3.11
# ALFRED's scenes belong to this client, whose server breaks with Werkzeug 2.1 and later.
install_packages ai2thor==2.1.0 'flask<2.1' 'werkzeug<2.1' 'numpy<2' 'gymnasium>=1.1,<2'
echo "Next: start an X server, then run: pr2l household --config configs/lebp/thor.yaml"
