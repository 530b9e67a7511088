"""Sets up a run's loggers, and flushes them at each checkpoint."""

from typing import Any

from lightning.pytorch import Callback, LightningModule, Trainer
from lightning.pytorch.loggers import TensorBoardLogger

from pr2l.config.settings import flatten_settings, to_stored_json
from pr2l.config.yaml_text import dump_yaml


class DefaultLogger(TensorBoardLogger):
    """Writes TensorBoard's events directly into the run directory."""

    def save(self) -> None:
        """Write nothing. Lightning would add a hparams.yaml beside config.yaml."""


class LoggerSetup(Callback):
    """Sends `config` to every logger as its hyperparameters.

    Args:
        adds_default_logger: Add a `DefaultLogger`. That waits for the start of training, because it creates
            the run directory.
    """

    def __init__(self, config: dict[str, Any], adds_default_logger: bool) -> None:
        self._config = config
        self._adds_default_logger = adds_default_logger

    def on_fit_start(self, trainer: Trainer, pl_module: Any) -> None:
        if not self._adds_default_logger:
            for logger in trainer.loggers:
                logger.log_hyperparams(flatten_settings(to_stored_json(self._config)))
            return
        # Events that a stopped run wrote after its last checkpoint are hidden.
        purge_step = pl_module.steps + 1 if trainer.ckpt_path else None
        logger = DefaultLogger(
            trainer.default_root_dir, name="", version="", default_hp_metric=False, purge_step=purge_step
        )
        logger.experiment.add_text("config", f"```yaml\n{dump_yaml(self._config)}```", pl_module.steps)
        trainer.loggers = [logger]

    def on_save_checkpoint(
        self, trainer: Trainer, pl_module: LightningModule, checkpoint: dict[str, Any]
    ) -> None:
        for logger in trainer.loggers:
            logger.save()
            if isinstance(logger, TensorBoardLogger):
                logger.experiment.flush()
