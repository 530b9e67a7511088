"""`lightning fit`, `lightning validate` and `lightning test`."""

import logging
import shlex
from typing import Any

from lightning.pytorch import LightningDataModule, Trainer
from lightning.pytorch.cli import LightningArgumentParser, LightningCLI

from pr2l.agent import get_portable_model_config
from pr2l.artifacts.checkpoint_metadata import CheckpointMetadata
from pr2l.artifacts.run_directory import RunDirectory
from pr2l.cli.early_checks import DEFAULT_DATA_CLASS
from pr2l.cli.options import expand_training_options
from pr2l.cli.parser import ConfigParser, convert_parser_error
from pr2l.cli.run_paths import RunPaths
from pr2l.cli.summaries import is_help_flag
from pr2l.cli.trust_option import TRUST_ADVICE, TRUST_FLAG, add_trust_option
from pr2l.config.credentials import require_credentials
from pr2l.config.instantiation import resolve_namespace
from pr2l.config.settings import format_options
from pr2l.config.trust import require_trusted
from pr2l.config.yaml_text import load_yaml
from pr2l.data import FeatureStore, TrajectoryData
from pr2l.errors import InputError, require_between
from pr2l.reports.result_text import format_data_results, format_episode_results
from pr2l.runtime.logs import suppress_lightning_messages
from pr2l.training.agent_module import AgentModule
from pr2l.training.base_module import BaseModule
from pr2l.training.held_out_module import HeldOutAlgorithm
from pr2l.training.stages import LoadedCheckpoint, prepare_evaluation, prepare_fit
from pr2l.training.trainer_factory import build_trainer
from pr2l.training.trainer_options import TRAINER_DEFAULTS, get_dev_run_batch_count

log = logging.getLogger(__name__)

_FAST_DEV_RUN_MESSAGE = "The fast_dev_run has finished. It keeps no files."
_CKPT_PATH_HELP = "The checkpoint to resume or evaluate: a file, or `last` or `best` of the run directory."
# The class that each of these flags describes if the user names none.
_NESTED_HELP_DEFAULTS = {"--model.encoder.help": "PromptedVLM", "--model.policy.help": "TransformerPolicy"}


class _LightningConfigParser(ConfigParser, LightningArgumentParser):
    pass


def _get_portable_data_config(data_config: dict[str, Any]) -> dict[str, Any]:
    """Return `data_config` without a missing `features` directory: a checkpoint may not choose an output."""
    arguments = data_config.get("init_args", {})
    features = arguments.get("features")
    if features and arguments.get("trajectories") and not FeatureStore(features).is_initialized:
        return data_config | {"init_args": arguments | {"features": None}}
    return data_config


def _format_checkpoint_options(checkpoint: dict[str, Any], is_trusted: bool) -> list[str]:
    """Return the options that `validate` and `test` take from `checkpoint`."""
    metadata = CheckpointMetadata.from_checkpoint(checkpoint)
    sections = {"model": get_portable_model_config(checkpoint)}
    # An agent that has an environment is evaluated in it, and needs no data.
    if not metadata.is_agent:
        sections["data"] = metadata.config["data"]
    elif metadata.held_out_episodes:
        sections["data"] = _get_portable_data_config(metadata.config["data"])
    if not is_trusted:
        for name in sections:
            require_trusted(metadata.config[name], TRUST_ADVICE)
    return format_options(sections)


def _expand_help_arguments(arguments: list[str]) -> list[str]:
    """Return `arguments` with the model and the class that a nested help flag needs."""
    if not any(argument.startswith(tuple(_NESTED_HELP_DEFAULTS)) for argument in arguments):
        return arguments
    # The parser finds a nested class's help only through a model. Every agent has an encoder and a policy.
    expanded = ["--model=pr2l.algorithms.PPO", *arguments]
    if default_class := _NESTED_HELP_DEFAULTS.get(arguments[-1]):
        expanded.append(default_class)
    return expanded


def _pin_encoder_revision(model_config: Any, checkpoint: dict[str, Any]) -> None:
    """Default the encoder's `revision` to the checkpoint's, because the Hub's main branch can move."""
    encoder_arguments = model_config.get("init_args.encoder.init_args", {})
    if "revision" not in encoder_arguments:
        return
    stored_encoder = get_portable_model_config(checkpoint)["init_args"].get("encoder", {})
    stored_arguments = stored_encoder.get("init_args", {})
    if encoder_arguments.get("model") == stored_arguments.get("model"):
        encoder_arguments.revision = encoder_arguments.revision or stored_arguments.get("revision")


class TrainingCLI(LightningCLI):
    """LightningCLI with a run directory, and with checkpoints that never override the user's options."""

    model: BaseModule
    datamodule: LightningDataModule
    _paths: RunPaths

    def __init__(self, command: str, arguments: list[str]) -> None:
        self._command = command
        self._arguments = arguments
        self._checkpoint: LoadedCheckpoint | None = None
        super().__init__(
            BaseModule,
            subclass_mode_model=True,
            save_config_callback=None,
            seed_everything_default=0,
            parser_class=_LightningConfigParser,
            parser_kwargs={
                "prog": f"lightning {command}",
                "description": "Every option, with its type and default.",
            },
            # With a subcommand, the parser would validate the config twice. `run_command` calls the method.
            run=False,
            auto_configure_optimizers=False,
            load_from_checkpoint_support=False,
        )

    def add_core_arguments_to_parser(self, parser: LightningArgumentParser) -> None:
        parser.add_lightning_class_args(Trainer, "trainer")
        parser.set_defaults({f"trainer.{name}": value for name, value in TRAINER_DEFAULTS.items()})
        parser.add_lightning_class_args(BaseModule, "model", subclass_mode=True)
        parser.add_subclass_arguments(LightningDataModule, "data", default={"class_path": DEFAULT_DATA_CLASS})
        parser.add_argument("--ckpt_path", type=str | None, help=_CKPT_PATH_HELP)
        if self._command != "fit":
            add_trust_option(parser)

    def parse_arguments(self, parser: LightningArgumentParser, args: Any) -> None:
        if any(map(is_help_flag, self._arguments)):
            options = _expand_help_arguments(self._arguments)
        else:
            self._paths = RunPaths.from_arguments(self._command, self._arguments)
            if self._paths.checkpoint_path:
                self._checkpoint = LoadedCheckpoint.from_file(self._paths.checkpoint_path)
            checkpoint_options = []
            if self._checkpoint and self._command != "fit":
                is_trusted = TRUST_FLAG in self._arguments
                checkpoint_options = _format_checkpoint_options(self._checkpoint.content, is_trusted)
            options = expand_training_options(checkpoint_options, self._arguments)
        try:
            self.config = parser.parse_args(options)
        except InputError as error:
            raise convert_parser_error(error) from error
        require_between(0, 2**32 - 1, seed_everything=self.config.seed_everything)

    def before_instantiate_classes(self) -> None:
        # `parse_args` has already validated the config, and validation is slow.
        config_yaml = self.parser.dump(self.config, skip_unset=False, skip_validation=True)
        self._settings = load_yaml(config_yaml)
        del self._settings["ckpt_path"]
        del self._settings["trainer"]["default_root_dir"]
        require_credentials(self._settings)
        if self._checkpoint:
            _pin_encoder_revision(self.config.model, self._checkpoint.content)

    def instantiate_classes(self) -> None:
        try:
            config = self.parser.instantiate(resolve_namespace(self.config.clone()))
        except (TypeError, ValueError) as error:
            raise convert_parser_error(error) from error
        self.model = config.model
        self.datamodule = config.data or TrajectoryData()
        trainer_options = vars(config.trainer) | {"default_root_dir": self._paths.run_directory.path}
        self._uses_default_logger = trainer_options["logger"] in (None, True)
        if self._uses_default_logger:
            trainer_options["logger"] = False
        self.trainer = build_trainer(trainer_options)

    def _log_on_rank_zero(self, message: str) -> None:
        if self.trainer.is_global_zero:
            log.info(message)

    def fit_model(self) -> None:
        """Train the model, unless the run has already finished."""
        model = self.model
        checkpoint = self._checkpoint
        last_path = self._paths.run_directory.last_checkpoint_path
        needs_training = prepare_fit(
            self.trainer, model, self.datamodule, self._settings, checkpoint, self._uses_default_logger
        )
        if not needs_training:
            return
        if self._paths.is_last_requested and not checkpoint:
            self._log_on_rank_zero(f"There is no {last_path} yet, so a new run starts.")
        datamodule = self.datamodule if model.is_offline else None
        self.trainer.fit(model, datamodule=datamodule, ckpt_path=checkpoint.path if checkpoint else None)
        if get_dev_run_batch_count(self.trainer):
            self._log_on_rank_zero(_FAST_DEV_RUN_MESSAGE)
            return
        test_command = _format_test_command(model, self._paths.run_directory)
        self._log_on_rank_zero(f"Trained to step {model.steps:,}. Next: {test_command}")

    def evaluate_checkpoint(self) -> None:
        """Evaluate the checkpoint on the split that the command names, and print the results."""
        model = self.model
        assert self._checkpoint is not None
        prepare_evaluation(
            self.trainer, model, self.datamodule, self._settings, self._checkpoint, self._command
        )
        datamodule = self.datamodule if model.evaluates_on_data else None
        evaluate = self.trainer.test if self._command == "test" else self.trainer.validate
        evaluate(model, datamodule=datamodule, verbose=False)
        if get_dev_run_batch_count(self.trainer):
            self._log_on_rank_zero(_FAST_DEV_RUN_MESSAGE)
        elif self.trainer.is_global_zero:
            _print_results(model)


def _format_test_command(model: BaseModule, run: RunDirectory) -> str:
    """Return the command that tests a finished run."""
    checkpoint_path = run.last_checkpoint_path
    options = ""
    if isinstance(model, AgentModule) and not model.env.name:
        if not (isinstance(model, HeldOutAlgorithm) and model.data.split_indices["test"]):
            options = " --model.env.id ENVIRONMENT"
        elif run.best_checkpoint_path.exists():
            checkpoint_path = run.best_checkpoint_path
    return f"lightning test --ckpt_path {shlex.quote(str(checkpoint_path))}{options}"


def _print_results(model: BaseModule) -> None:
    directory = model.results_directory
    videos_suffix = ""
    if isinstance(model, AgentModule) and not model.evaluates_on_data:
        print(format_episode_results(model.results))
        if model.evaluation.videos:
            videos_suffix = f" and {directory.video_directory}/"
    else:
        print(format_data_results(model.results))
    print(f"Wrote {directory.results_path}{videos_suffix}")


def run_command(arguments: list[str]) -> TrainingCLI:
    """Run `fit`, `validate` or `test`, and return the CLI, which has the `model` and the `trainer`."""
    suppress_lightning_messages()
    command, *options = arguments
    training_cli = TrainingCLI(command, options)
    if command == "fit":
        training_cli.fit_model()
    else:
        training_cli.evaluate_checkpoint()
    return training_cli
