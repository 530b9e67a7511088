"""Compares the expansions of ALFRED's true plans with the actions that its expert recorded."""

import argparse
from collections import Counter

from tabulate import tabulate

from pr2l.envs.alfred.files import SPLITS, find_trajectory_files, open_json
from pr2l.lebp.control.expansion import compare_with_recorded_actions


def count_reproduced_actions(root: str, split: str) -> Counter[str]:
    """Count the trajectories and manipulations of `split`, those reproduced, and each cause of failure."""
    counts = Counter[str]()
    for path in find_trajectory_files(root, split):
        with open_json(path) as trajectory:
            causes = list(compare_with_recorded_actions(trajectory))
        counts.update({"trajectories": 1, "trajectories reproduced whole": int(not any(causes))})
        counts.update({"manipulations": len(causes), "manipulations reproduced": causes.count(None)})
        counts.update(filter(None, causes))
    return counts


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("root", nargs="?", default="data/alfred", help="the directory of ALFRED's data")
    root = parser.parse_args().root
    counts_by_split = [count_reproduced_actions(root, split) for split in SPLITS]
    names = sum(counts_by_split, Counter())
    print(tabulate([[name, *(counts[name] for counts in counts_by_split)] for name in names], SPLITS))


if __name__ == "__main__":
    main()
