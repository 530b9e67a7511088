"""The `--trust_checkpoint` option, which several commands share."""

import argparse

TRUST_FLAG = "--trust_checkpoint"
TRUST_ADVICE = f"add {TRUST_FLAG}"


def add_trust_option(parser: argparse.ArgumentParser) -> None:
    """Add `--trust_checkpoint` to `parser`."""
    parser.add_argument(
        TRUST_FLAG,
        action="store_true",
        help="Allow another user's checkpoint to run the code and read the variables that it names.",
    )
