#!/bin/sh
# Creates .venv-habitat, the interpreter that configs/habitat/ names.
set -eu
simulator=habitat
. "$(dirname "$0")/conda_env.sh"

create_environment ${engine:+--channel aihabitat habitat-sim=0.3.3 headless} python=3.9
install_packages 'habitat-lab>=0.3.3,<0.4' 'gymnasium>=1.1,<2'
echo "Next: download HM3D and its episodes, then run: pr2l doctor --config configs/habitat/objectnav.yaml"
