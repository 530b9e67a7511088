#!/bin/sh
# Creates .venv-minedojo, the interpreter that configs/minedojo/ names.
set -eu
simulator=minedojo
. "$(dirname "$0")/conda_env.sh"

create_environment ${engine:+openjdk=8} python=3.11
# Later versions of these reject the gym that MineDojo pins.
install_packages pip==23.2.1 setuptools==65.5.0 wheel==0.38.4
install_packages --no-build-isolation gym==0.21.0 'numpy<1.24'
install_packages minedojo==0.1 'numpy<1.24' 'gymnasium>=1.1,<2'
"$(dirname "$0")/patch_minedojo.sh" "$prefix/lib/python3.11/site-packages/minedojo/sim/Malmo/Minecraft/build.gradle"
echo "Next: install xvfb, xauth and x11-xserver-utils, then run: pr2l doctor"
