"""HM3D ObjectNav on habitat-lab. It runs in the simulator's own interpreter, from Python 3.9 on."""
