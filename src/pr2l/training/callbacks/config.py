"""Stores a run's settings, in its directory and in its checkpoints."""

from typing import Any

from lightning.pytorch import Callback, LightningModule, Trainer

from pr2l.artifacts.checkpoint_metadata import CheckpointMetadata, update_metadata
from pr2l.artifacts.run_directory import RunDirectory
from pr2l.config.credentials import find_credentials, redact_credentials
from pr2l.config.settings import find_differences
from pr2l.config.yaml_text import dump_yaml


class ConfigWriter(Callback):
    """Writes `config.yaml`, or `config-from-step-N.yaml` for a resume with other settings.

    Args:
        config: The settings as the user gave them.
        stored_config: The settings for checkpoints, without credentials and with models' revisions pinned.
    """

    def __init__(self, run: RunDirectory, config: dict[str, Any], stored_config: dict[str, Any]) -> None:
        self._run = run
        self._config = config
        self._stored_config = stored_config
        self._is_config_changed = False
        # Each entry holds the `config` that trained the run `until_step`.
        self._earlier_configs: list[dict[str, Any]] = []

    def on_load_checkpoint(
        self, trainer: Trainer, pl_module: LightningModule, checkpoint: dict[str, Any]
    ) -> None:
        metadata = CheckpointMetadata.from_checkpoint(checkpoint)
        self._earlier_configs = metadata.earlier_configs
        self._is_config_changed = bool(find_differences(metadata.config, self._stored_config))
        if self._is_config_changed and metadata.steps:
            previous = {"until_step": metadata.steps, "config": redact_credentials(metadata.config)}
            self._earlier_configs = [*self._earlier_configs, previous]

    def on_fit_start(self, trainer: Trainer, pl_module: Any) -> None:
        if not trainer.is_global_zero:
            return
        text = dump_yaml(self._config)
        is_private = bool(find_credentials(self._config))
        resume_name = f"config-from-step-{pl_module.steps}.yaml"
        if not trainer.ckpt_path or not self._run.config_path.exists():
            self._run.outputs.write(self._run.config_path.name, text, is_private)
        elif self._is_config_changed or self._run.config_path.read_bytes() != text.encode():
            self._run.outputs.write(resume_name, text, is_private)
        else:
            # It is from a resume that was stopped before its first checkpoint, and so trained nothing.
            self._run.outputs.remove(resume_name)

    def on_save_checkpoint(
        self, trainer: Trainer, pl_module: LightningModule, checkpoint: dict[str, Any]
    ) -> None:
        update_metadata(checkpoint, config=self._stored_config, earlier_configs=self._earlier_configs)
