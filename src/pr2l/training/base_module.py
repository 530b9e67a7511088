"""The base class of every model that `lightning fit` trains, whether or not it is an agent."""

from collections.abc import Iterable
from contextlib import ExitStack
from pathlib import Path
from typing import Any, ClassVar

import torch
from lightning.pytorch import LightningDataModule, LightningModule, Trainer
from lightning.pytorch.trainer.states import TrainerFn
from torch import Tensor

from pr2l.artifacts.checkpoint_metadata import FORMAT_VERSION, CheckpointMetadata, update_metadata
from pr2l.artifacts.checkpoints import read_checkpoint
from pr2l.artifacts.run_directory import RunDirectory
from pr2l.artifacts.training_history import TrainingHistory
from pr2l.config.constructor_arguments import RecordsArguments
from pr2l.data import TrajectoryData
from pr2l.errors import require
from pr2l.runtime.files import expand_user_path
from pr2l.runtime.ranks import Ranks
from pr2l.runtime.seeding import Split
from pr2l.training.python_api import connect_trainer


class BaseModule(RecordsArguments, LightningModule):
    """A LightningModule with a run directory, a step count, and checkpoints that describe it.

    Args:
        init_from: A checkpoint whose weights initialize a new run.
        keep_epochs: The epochs after which an additional checkpoint, `epoch-N.ckpt`, is kept.
    """

    # The settings that identify the experiment, and that a resume therefore cannot change.
    fixed_on_resume: ClassVar[tuple[str, ...]] = ("class_path",)
    # Whether it trains on stored data. `steps` then counts updates, and otherwise environment steps.
    is_offline: ClassVar[bool] = False

    # The number of epochs to train for, unless `trainer.max_epochs` is set.
    planned_epochs: int
    # The interval between checkpoints within an epoch. With None, they are saved only between epochs.
    checkpoint_seconds: float | None = None
    # Scores are compared lexicographically, and the weights with the highest are kept as `best.ckpt`.
    validation_score: list[float]
    results: dict[str, Any]
    # The checkpoint that `validate` or `test` evaluates, or that `fit` keeps up to date.
    checkpoint_path: Path | None = None
    # The stage that `pr2l.training.stages` has prepared, until its teardown.
    prepared_stage: str | None = None

    def __init__(self, init_from: str | None = None, keep_epochs: list[int] | None = None) -> None:
        super().__init__()
        self.init_from = init_from
        self.keep_epochs = keep_epochs or []
        self.seed = 0
        self.steps = 0
        self.resources = ExitStack()
        # All settings of the run, in the form of `config.yaml`.
        self.run_config: dict[str, Any] = {}
        self.training_history = TrainingHistory()
        # The digest of the checkpoint that is resumed or evaluated.
        self.weights_digest: str | None = None
        # The checkpoint to take the weights from, until the network has been built.
        self.initial_checkpoint: dict[str, Any] | None = None

    @property
    def trainer(self) -> Trainer:
        return super().trainer

    @trainer.setter
    def trainer(self, trainer: Trainer | None) -> None:
        LightningModule.trainer.fset(self, trainer)  # type: ignore[attr-defined]
        if trainer is not None:
            connect_trainer(trainer)

    def check_settings(self, world_size: int) -> None:
        """Reject settings that cannot work on `world_size` ranks, before any of them starts."""

    def check_data(self, data: LightningDataModule) -> None:
        """Reject a `data` section that this module cannot use."""
        require(
            isinstance(data, TrajectoryData) and not data.is_configured,
            f"{type(self).__name__} takes no data: remove the `data` section",
        )

    def pin_arguments(self, arguments: dict[str, Any]) -> None:
        """Add exact versions, such as a model's commit, to the `arguments` that checkpoints store."""

    def prepare_dev_run(self, batch_count: int) -> None:
        """Shorten the work that Lightning's `fast_dev_run` does not limit, such as an evaluation."""

    def prepare_stage(self, trainer: Trainer, stage: str, checkpoint: dict[str, Any] | None) -> None:
        """Check all that needs no simulator or model. `checkpoint` is the one to resume or evaluate."""
        if stage == "fit":
            self.check_settings(trainer.world_size)
        starts_new_run = checkpoint is None
        if checkpoint is not None:
            metadata = CheckpointMetadata.from_checkpoint(checkpoint)
            self.steps = metadata.steps
            self.weights_digest = metadata.weights_digest
        elif self.init_from:
            checkpoint = read_checkpoint(expand_user_path(self.init_from))
        self.training_history = TrainingHistory.from_checkpoint(checkpoint, starts_new_run)
        self.initial_checkpoint = checkpoint

    def configure_data(self, trainer: Trainer, stage: str, data: LightningDataModule) -> None:
        """Tell `data` what the stage needs. It follows `prepare_stage`, and precedes Lightning's hooks."""

    @property
    def evaluates_on_data(self) -> bool:
        """Whether validation and the test read the data module, instead of running an environment."""
        return False

    @property
    def has_validation(self) -> bool:
        return True

    @property
    def steps_per_epoch(self) -> int:
        return int(self.trainer.num_training_batches)

    @property
    def final_step(self) -> int:
        """The value of `steps` after the last epoch."""
        return max((self.trainer.max_epochs or 0) * self.steps_per_epoch, self.steps)

    @property
    def ranks(self) -> Ranks:
        return Ranks.from_trainer(self.trainer)

    @property
    def shows_progress(self) -> bool:
        return self.trainer.progress_bar_callback is not None and self.trainer.is_global_zero

    @property
    def run_directory(self) -> RunDirectory:
        return RunDirectory(Path(self.trainer.default_root_dir))

    @property
    def evaluation_split(self) -> Split:
        return "test" if self.trainer.state.fn == TrainerFn.TESTING else "validation"

    @property
    def results_directory(self) -> RunDirectory:
        return get_results_directory(self.trainer, self.evaluation_split)

    @property
    def trainable_parameters(self) -> list[Tensor]:
        return [parameter for parameter in self.parameters() if parameter.requires_grad]

    def setup(self, stage: str) -> None:
        require(
            len(set(self.ranks.gather(self.steps))) == 1,
            "the ranks see different checkpoints: put the run on a shared file system",
        )

    def teardown(self, stage: str) -> None:
        self.prepared_stage = None
        self.resources.close()

    def run_validation(self, batch: Any) -> None:
        """Validate during training: log the metrics, and set `validation_score`."""
        raise NotImplementedError

    def evaluate_checkpoint(self, batch: Any) -> dict[str, float]:
        """Evaluate on `evaluation_split`, set and write `results`, and return the metrics to log."""
        raise NotImplementedError

    def describe_checkpoint(self) -> dict[str, Any]:
        """Return the entries of `results.json` that identify the evaluated weights."""
        assert self.checkpoint_path is not None
        return {
            "checkpoint": self.checkpoint_path.name,
            "steps": self.steps,
            "weights_digest": self.weights_digest,
        }

    def validation_step(self, batch: Any, *_: Any) -> None:
        """Run a whole validation. Its loader has one batch, and so has the test's."""
        if self.trainer.state.fn == TrainerFn.FITTING:
            self.run_validation(batch)
        else:
            self.test_step(batch)

    def test_step(self, batch: Any, *_: Any) -> None:
        metrics = self.evaluate_checkpoint(batch)
        # This also makes them the result of `Trainer.test`. Loggers take `step` as their axis.
        self.log_dict(metrics | {"step": float(self.steps)}, batch_size=1, sync_dist=True)

    def log_metrics(self, metrics: dict[str, float], progress_bar_names: Iterable[str] = ()) -> None:
        """Log `metrics`, which are already reduced over ranks, with `steps` as their axis."""
        for logger in self.loggers:
            logger.log_metrics(metrics, step=self.steps)
        # For callbacks such as EarlyStopping. `self.log` would reduce the metrics a second time.
        self.trainer.callback_metrics.update({name: torch.tensor(value) for name, value in metrics.items()})
        self.trainer.progress_bar_metrics.update(
            {name: metrics[name] for name in progress_bar_names if name in metrics}
        )

    def on_save_checkpoint(self, checkpoint: dict[str, Any]) -> None:
        update_metadata(
            checkpoint,
            format_version=FORMAT_VERSION,
            steps=self.steps,
            training_history=self.training_history.state_dict(),
        )


def get_results_directory(trainer: Trainer, split: Split) -> RunDirectory:
    """Return where an evaluation on `split` writes. Only a test writes into the run directory itself."""
    run_path = Path(trainer.default_root_dir)
    return RunDirectory(run_path if split == "test" else run_path / "validation")
