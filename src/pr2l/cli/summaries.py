"""The short help of the commands whose full option list needs torch, which takes seconds to import."""

import re
from collections.abc import Sequence

HELP_ALL_FLAG = "--help_all"
_HELP_FLAG = re.compile(r"-h|--([\w.]+\.)?help(=.*)?")
_SHORT_FOOTER = f"{HELP_ALL_FLAG} lists every option."
_FOOTER = f"{_SHORT_FOOTER} Later configs override earlier ones, and flags override configs."
_DEVICES_OPTION = "  --devices N               Start N processes, one for each GPU if there are GPUs."
_COLLECT_OPTIONS = f"""\
  --config FILE             Read model.env, data.collect and data.trajectories from this config.
  --out DIR                 Write the trajectories to this directory.
  --collect.episodes N      Record N episodes.
{_DEVICES_OPTION}"""

# The keys are the words that select a command.
HELP_SUMMARIES = {
    ("fit",): f"""\
usage: lightning fit --config FILE [--config OVERLAY ...] [options]

Train the model that the configs describe.

  --ckpt_path last                  Resume the run, or start it if it has no checkpoint.
  --trainer.default_root_dir DIR    Write the run to DIR (default: checkpoints/ and the configs' names).
  --seed_everything N               Set the random seed (default: 0).
  --trainer.devices N               Train on N devices, together with --trainer.strategy ddp.
  --model.NAME VALUE                Override a setting of the configs, as in --model.encoder.layers 1.
  --model.help PPO                  List the settings of an algorithm.
  --model.encoder.help PromptedVLM  List the settings of an encoder.
  --model.policy.help CNNPolicy     List the settings of a policy.
  --print_config                    Print the merged settings, and exit.

{_FOOTER}""",
    ("test",): f"""\
usage: lightning test --ckpt_path RUN/last.ckpt [options]

Evaluate a checkpoint on the test episodes or examples, and write RUN/results.json and videos.

  --model.evaluation.episodes N     Run N episodes.
  --model.evaluation.greedy false   Sample the actions instead of taking the argmax.
  --trainer.devices N               Divide the episodes among N devices, with --trainer.strategy ddp.
  --trainer.default_root_dir DIR    Write the results to DIR (default: the checkpoint's directory).
  --trust_checkpoint                Allow another user's checkpoint to run the code that it names.

{_FOOTER}""",
    ("validate",): f"""\
usage: lightning validate --ckpt_path RUN/last.ckpt [options]

Evaluate a checkpoint on the validation episodes or examples, and write RUN/validation/results.json.

  --model.evaluation.validation_episodes N    Run N episodes.

The options of `lightning test` also apply.

{_FOOTER}""",
    ("collect",): f"""\
usage: pr2l collect [--config FILE] [options]

Record the environment's expert, or a checkpoint, as trajectories. Repeat the command to resume.

{_COLLECT_OPTIONS}
  --env.id ID               Use the environment with this Gymnasium id.
  --collect.checkpoint FILE Record this agent instead of the expert.

{_FOOTER}""",
    ("import",): """\
usage: pr2l import {contractors,habitat,minari} [options]

Convert an external data set to trajectories. Each format has its own --help.""",
    ("import", "contractors"): """\
usage: pr2l import contractors RECORDING ... --out DIR [options]

Convert the Minecraft recordings of VPT's contractors to trajectories. Each RECORDING is an .mp4 file with a
.jsonl file of the same name, or a directory of them. Repeat the command to resume.

  --size HEIGHT WIDTH       Resize the frames to this size (default: 160 256, MineCLIP's input size).
  --exact_camera            Keep fractional camera degrees, which the upstream converters truncate.
  --skip_damaged            Skip the recordings that cannot be read.""",
    ("import", "habitat"): f"""\
usage: pr2l import habitat --demonstrations FILE [options]

Replay Habitat-Web demonstrations, and record them as trajectories. Repeat the command to resume.

{_COLLECT_OPTIONS}

{_FOOTER}""",
    ("import", "minari"): f"""\
usage: pr2l import minari DATASET --out DIR [options]

Convert a downloaded Minari data set to trajectories. DATASET is its id or its directory. Repeat the command
to resume.

  --image_key KEY           Read images from this observation entry. It can be repeated (default: all).
  --extras KEY ...          Pass these non-image observation entries to the policy.

{_SHORT_FOOTER}""",
    ("embed",): f"""\
usage: pr2l embed [--config FILE] [options]

Encode trajectories, and store their features. Repeat the command to resume.

  --config FILE             Read the encoder, prompt, readout, chunk size and data paths from this config.
  --trajectories DIR        Read the trajectories from this directory.
  --prompts TEXT ...        Encode several prompts with one pass of the vision tower.
  --out DIR                 Write the features to DIR (default: with the trajectories, where fit finds them).
{_DEVICES_OPTION}

{_FOOTER}""",
    ("follow",): f"""\
usage: pr2l follow POLICY [--text SENTENCE | --visual FILE | --examples DIR] [options]

Evaluate STEVE-1 on a goal in test episodes, and write results.json and videos. POLICY is a checkpoint, or
the upstream weights.

  --text SENTENCE           Use a text goal. A {{name}} field is filled from the environment's info.
  --prior FILE              Convert the text to a goal embedding with this prior.
  --visual FILE             Use an image, or the end of a video, as the goal (also --image, --clip).
  --examples DIR            Use the end of a trajectory in DIR that reached the same target as the goal.
  --guidance SCALE          Set the classifier-free guidance scale. 0 gives the conditional policy.
  --sweep SCALE ...         Test each goal at each scale, and without a goal, and plot the success rates.
  --episodes N              Run N episodes (default: 1, or in a sweep as many as the checkpoint's test).
  --env.NAME VALUE          Override an environment setting, as in --env.kwargs.goals [sofa].
  --mineclip FILE           Load MineCLIP from this attn.pth file. The upstream weights require it.
  --out DIR                 Write the results to DIR (default: follow/ or sweep/, beside a checkpoint).

{_FOOTER}""",
    ("household",): f"""\
usage: pr2l household [--config FILE] [options]

Evaluate LEBP on household test tasks, and write results.json, plans and videos. By default it uses
ground-truth plans and perception, in the house simulator. Repeat the command to resume.

  --language CKPT           Predict the plans from the instructions with this checkpoint.
  --depth CKPT              Predict depth with this checkpoint.
  --segmentation CKPT       Predict segmentation with this checkpoint.
  --bfloat16                Run the depth and segmentation models in bfloat16.
  --task N                  Run only the task with index N.
  --review                  Pause after exploration, so that you can edit the plan. It requires --task.
  --plan FILE               Execute the plan in this file. It requires --task.
  --evaluation.episodes N   Run N tasks (default: 70).
  --evaluation.videos N     Record N tasks as videos (default: 7).
  --exploration_steps N     Explore for at most N steps before planning (default: 400).
  --env.NAME VALUE          Override an environment setting, as in --env.kwargs.rooms 1.
{_DEVICES_OPTION}
  --out DIR                 Write to DIR (default: in checkpoints/household/, named after the options).

{_FOOTER}""",
    ("doctor",): f"""\
usage: pr2l doctor [--config FILE]

Start each installed simulator in a worker process, render a frame, and take a step. Print a fix for each
known failure.

  --config FILE             Check only the environment of this config.
  --env.id ID               Check only the environment with this Gymnasium id.

{_SHORT_FOOTER}""",
}


def is_help_flag(argument: str) -> bool:
    """Return whether `argument` requests the help of a command, or of a class as `--model.help` does."""
    return bool(_HELP_FLAG.fullmatch(argument))


def find_help_summary(arguments: Sequence[str]) -> str | None:
    """Return the command's summary, if `arguments` request help and the command has a summary."""
    if "-h" not in arguments and "--help" not in arguments:
        return None
    return HELP_SUMMARIES.get(tuple(arguments[:2])) or HELP_SUMMARIES.get(tuple(arguments[:1]))
