"""The names of Meta-World's tasks and benchmarks, and an instruction for each task."""

import difflib
from collections.abc import Sequence

from metaworld import env_dict

from pr2l.errors import InputError, require

BENCHMARKS = {"MT10": list(env_dict.MT10_V3), "MT25": list(env_dict.MT25_V3), "MT50": list(env_dict.MT50_V3)}

# The metaworld package has no text for its tasks. Stored features and checkpoints depend on these sentences.
INSTRUCTIONS = {
    "assembly-v3": "Pick up the nut and place it onto the peg.",
    "basketball-v3": "Dunk the basketball into the basket.",
    "bin-picking-v3": "Move the cube from one bin into the other.",
    "box-close-v3": "Pick up the lid and close the box with it.",
    "button-press-topdown-v3": "Press the button from the top.",
    "button-press-topdown-wall-v3": "Bypass the wall and press the button from the top.",
    "button-press-v3": "Press the button from the front.",
    "button-press-wall-v3": "Bypass the wall and press the button from the front.",
    "coffee-button-v3": "Press the button of the coffee machine.",
    "coffee-pull-v3": "Pull the mug away from the coffee machine.",
    "coffee-push-v3": "Push the mug under the coffee machine.",
    "dial-turn-v3": "Turn the dial.",
    "disassemble-v3": "Lift the nut off the peg.",
    "door-close-v3": "Close the door.",
    "door-lock-v3": "Lock the door.",
    "door-open-v3": "Open the door.",
    "door-unlock-v3": "Unlock the door.",
    "drawer-close-v3": "Close the drawer.",
    "drawer-open-v3": "Open the drawer.",
    "faucet-close-v3": "Close the faucet.",
    "faucet-open-v3": "Open the faucet.",
    "hammer-v3": "Hit the nail with the hammer.",
    "hand-insert-v3": "Put the block into the hole in the table.",
    "handle-press-side-v3": "Press the handle down from the side.",
    "handle-press-v3": "Press the handle down.",
    "handle-pull-side-v3": "Pull the handle up from the side.",
    "handle-pull-v3": "Pull the handle up.",
    "lever-pull-v3": "Pull the lever up.",
    "peg-insert-side-v3": "Insert the peg sideways into the hole.",
    "peg-unplug-side-v3": "Unplug the peg sideways.",
    "pick-out-of-hole-v3": "Lift the puck out of the hole.",
    "pick-place-v3": "Pick up the puck and move it to the goal.",
    "pick-place-wall-v3": "Pick up the puck, bypass the wall and move the puck to the goal.",
    "plate-slide-back-side-v3": "Slide the plate sideways out of the cabinet.",
    "plate-slide-back-v3": "Slide the plate out of the cabinet.",
    "plate-slide-side-v3": "Slide the plate sideways into the cabinet.",
    "plate-slide-v3": "Slide the plate into the cabinet.",
    "push-back-v3": "Pull the puck back to the goal.",
    "push-v3": "Push the puck to the goal.",
    "push-wall-v3": "Bypass the wall and push the puck to the goal.",
    "reach-v3": "Move the gripper to the goal.",
    "reach-wall-v3": "Bypass the wall and move the gripper to the goal.",
    "shelf-place-v3": "Pick up the block and place it on the shelf.",
    "soccer-v3": "Kick the ball into the goal.",
    "stick-pull-v3": "Grasp the stick and pull the thermos with it.",
    "stick-push-v3": "Grasp the stick and push the thermos with it.",
    "sweep-into-v3": "Sweep the block into the hole.",
    "sweep-v3": "Sweep the block off the table.",
    "window-close-v3": "Close the window.",
    "window-open-v3": "Open the window.",
}


def resolve_task_names(tasks: str | Sequence[str]) -> list[str]:
    """Return the task names of a benchmark's name, of one task's name, or of a list of task names."""
    task_names = BENCHMARKS.get(tasks, [tasks]) if isinstance(tasks, str) else tasks
    require(
        isinstance(task_names, Sequence) and task_names and all(isinstance(name, str) for name in task_names),
        f"tasks must be a task's name, a list of task names, or one of {list(BENCHMARKS)}; got {tasks!r}",
    )
    for name in task_names:
        if name not in INSTRUCTIONS:
            similar_names = difflib.get_close_matches(name, INSTRUCTIONS) or list(INSTRUCTIONS)
            raise InputError(
                f"{name!r} is not a Meta-World task. Set tasks to one of {list(BENCHMARKS)}, "
                f"or to task names such as {', '.join(similar_names[:3])}"
            )
    require(len(set(task_names)) == len(task_names), f"tasks must not repeat a name; got {tasks!r}")
    return list(task_names)
