"""The defaults of Lightning's Trainer for a run, and the options that a run cannot honor."""

from lightning.pytorch import Trainer
from lightning.pytorch.strategies import DDPStrategy, SingleDeviceStrategy

from pr2l.errors import require
from pr2l.training.strategy import FixedBucketDDPStrategy

TRAINER_DEFAULTS = {
    "devices": 1,
    "check_val_every_n_epoch": 10,
    "num_sanity_val_steps": 0,
    "enable_model_summary": False,
    "enable_autolog_hparams": False,
    "log_every_n_steps": 1,
}
_PRECISIONS = ("32-true", "bf16-mixed", "16-mixed")

# For each unsupported attribute of the Trainer: its default, and what to use instead.
type _UnsupportedOptions = dict[str, tuple[object, str]]
_UNSUPPORTED_OPTIONS: _UnsupportedOptions = {
    "overfit_batches": (0, "every rollout is new"),
    "barebones": (False, "a run always keeps its checkpoints"),
    "min_steps": (None, "use trainer.min_epochs"),
    "limit_test_batches": (1.0, "use model.evaluation.episodes"),
}
_UNSUPPORTED_ONLINE_OPTIONS: _UnsupportedOptions = {
    "val_check_interval": (1.0, "an epoch is one rollout, so use trainer.check_val_every_n_epoch"),
}
_UNSUPPORTED_OFFLINE_OPTIONS: _UnsupportedOptions = {
    "accumulate_grad_batches": (1, "use model.batch_size"),
    "gradient_clip_val": (None, "use model.max_grad_norm"),
    "limit_train_batches": (1.0, "use trainer.max_steps"),
}


def has_option(trainer: Trainer, name: str, value: object) -> bool:
    """Return whether the option has `value`. To Lightning, the count 1 and the fraction 1.0 differ."""
    actual = getattr(trainer, name, None)
    return actual == value and (value != 1 or type(actual) is type(value))


def get_dev_run_batch_count(trainer: Trainer) -> int:
    """Return the number of batches of `fast_dev_run`, or 0 in an ordinary run."""
    return int(trainer.fast_dev_run)  # type: ignore[attr-defined]


def check_precision(precision: object) -> None:
    require(
        precision in _PRECISIONS,
        f"trainer.precision must be one of {', '.join(_PRECISIONS)}, not {precision}. "
        "The encoder has its own dtype",
    )


def _reject_options(trainer: Trainer, options: _UnsupportedOptions, scope: str = "") -> None:
    for name, (default, alternative) in options.items():
        # `fast_dev_run` sets the batch limits itself.
        if not (get_dev_run_batch_count(trainer) and name.startswith("limit_")):
            require(
                has_option(trainer, name, default), f"trainer.{name} is not supported{scope}: {alternative}"
            )


def check_trainer_options(trainer: Trainer) -> None:
    """Reject the options that no stage of any model supports."""
    _reject_options(trainer, _UNSUPPORTED_OPTIONS)
    check_precision(trainer.precision)
    strategy = trainer.strategy
    is_ddp = type(strategy) in (DDPStrategy, FixedBucketDDPStrategy)
    require(
        isinstance(strategy, SingleDeviceStrategy) or (is_ddp and vars(strategy)["_start_method"] == "popen"),
        "trainer.strategy must be auto or ddp. In a notebook, set devices=1",
    )


def configure_fit_options(trainer: Trainer, is_offline: bool) -> None:
    """Reject the options that this kind of training cannot honor, and resolve the validation schedule."""
    if is_offline:
        _reject_options(trainer, _UNSUPPORTED_OFFLINE_OPTIONS, " offline")
    else:
        _reject_options(trainer, _UNSUPPORTED_ONLINE_OPTIONS, " online")
    if trainer.max_steps != -1:
        require(trainer.max_steps > 0, f"trainer.max_steps must be positive or -1, got {trainer.max_steps}")
        require(not trainer.min_epochs, "trainer.max_steps cannot be combined with trainer.min_epochs")
    if has_option(trainer, "val_check_interval", 1.0):
        require(trainer.check_val_every_n_epoch, "trainer.check_val_every_n_epoch must be a positive number")
        return
    # For a duration, Lightning does not set this attribute.
    interval = getattr(trainer, "val_check_interval", None)
    require(
        isinstance(interval, int | float) and interval > 0,
        "trainer.val_check_interval must be a positive number of updates, or a fraction of an epoch",
    )
    require(
        trainer.check_val_every_n_epoch in (None, 1, TRAINER_DEFAULTS["check_val_every_n_epoch"]),
        "trainer.val_check_interval replaces trainer.check_val_every_n_epoch: set only one of them",
    )
    # With None, Lightning counts updates from the start of the run.
    trainer.check_val_every_n_epoch = None if isinstance(interval, int) else 1


def is_stopping(trainer: Trainer) -> bool:
    """Return whether a request to stop ends the run after the current update. `min_epochs` overrides it."""
    return trainer.should_stop and trainer.fit_loop._can_stop_early
