"""The test process's side of `minedojo_bridge`, which only MineDojo's interpreter can import."""

import json
from pathlib import Path

FAKE_MINEDOJO_ID = "tests.support.minedojo_bridge:pr2l/MineDojo-v0"
FAKE_MINEDOJO_PLAY_ID = "tests.support.minedojo_bridge:pr2l/MineDojoPlay-v0"


def read_ticks():
    """Return the fake bridge's record of each game tick so far."""
    return [json.loads(line) for line in Path("bridge.jsonl").read_text().splitlines()]
