"""The base class of models that are not agents, and that learn from examples."""

import json
import pkgutil
from contextlib import suppress
from pathlib import Path
from typing import Any, ClassVar, Self

import torch
from lightning.pytorch import LightningDataModule, Trainer
from tensordict import TensorDict
from torch import Tensor, nn
from torch.utils.data import DataLoader

from pr2l.artifacts.checkpoint_metadata import CheckpointMetadata, update_metadata
from pr2l.artifacts.checkpoints import read_checkpoint
from pr2l.artifacts.run_directory import RESULTS_FORMAT_VERSION
from pr2l.artifacts.training_history import TrainingHistory
from pr2l.config.instantiation import instantiate_stored_settings
from pr2l.config.settings import to_stored_json
from pr2l.config.trust import require_trusted
from pr2l.data.examples import ExampleRequest, Examples
from pr2l.data.loading import MicroBatchStream
from pr2l.errors import InputError, require, require_between
from pr2l.evaluation.metrics import get_scalar_metrics
from pr2l.evaluation.outputs import require_test_outputs, write_results
from pr2l.runtime.checksums import compute_checksum
from pr2l.runtime.files import expand_user_path
from pr2l.runtime.progress import create_progress_bar
from pr2l.runtime.seeding import Split, derive_seed
from pr2l.runtime.weights import load_weights
from pr2l.training.base_module import BaseModule, get_results_directory
from pr2l.training.offline_updater import OfflineUpdater, sum_metrics


class Supervised(BaseModule):
    """A subclass implements `build` and `loss`, and may override the other methods that precede `load`.

    Args:
        epochs: The number of passes over the data.
        batch_size: The number of examples in an update, over all ranks.
        micro_batch_size: The maximum number of examples in one forward pass on one rank, also in evaluation.
        learning_rate: The learning rate of AdamW after the warm-up.
        warmup_steps: The number of updates over which the learning rate rises linearly from zero.
        decay_steps: The number of updates over which the learning rate decays linearly to zero. With null
            the rate is constant.
        weight_decay: The weight decay coefficient of AdamW.
        max_grad_norm: The maximum norm of the gradient. With null it is not clipped.
        checkpoint_seconds: The interval in seconds at which `last.ckpt` is also saved within an epoch.
    """

    fixed_on_resume: ClassVar[tuple[str, ...]] = (*BaseModule.fixed_on_resume, "batch_size")
    is_offline = True
    data_class: ClassVar[type[Examples]] = Examples
    # The validation metric that selects `best.ckpt`, with 1 to maximize it or -1 to minimize it.
    selection_metric: ClassVar[tuple[str, int]] = ("loss", -1)
    network: nn.Module
    # An instance of `data_class`.
    data: Any

    def __init__(
        self,
        epochs: int = 10,
        batch_size: int = 64,
        micro_batch_size: int = 64,
        learning_rate: float = 1e-4,
        warmup_steps: int = 0,
        decay_steps: int | None = None,
        weight_decay: float = 0.01,
        max_grad_norm: float | None = 1.0,
        checkpoint_seconds: float = 300,
        **kwargs: Any,
    ) -> None:
        super().__init__(**kwargs)
        require_between(1, 10**9, epochs=epochs)
        require_between(1, 10**6, batch_size=batch_size, micro_batch_size=micro_batch_size)
        require_between(0, 10**9, warmup_steps=warmup_steps, checkpoint_seconds=checkpoint_seconds)
        require_between(0, 100, weight_decay=weight_decay)
        self.automatic_optimization = False
        self.planned_epochs = epochs
        self.batch_size = batch_size
        self.micro_batch_size = micro_batch_size
        self.warmup_steps = warmup_steps
        self.weight_decay = weight_decay
        self.checkpoint_seconds = checkpoint_seconds
        self.updater = OfflineUpdater(learning_rate, decay_steps, max_grad_norm)
        self._max_example_count: int | None = None

    def build(self, pretrained: bool) -> nn.Module:
        """Create the network from only the constructor's arguments and `self.description`.

        Args:
            pretrained: False if a checkpoint's weights are about to replace all of the network's.
        """
        raise NotImplementedError

    def loss(self, batch: TensorDict) -> dict[str, Tensor]:
        """Return the `loss` to minimize and other metrics to log, each summed over the batch's examples."""
        raise NotImplementedError

    def create_description(self) -> dict[str, Any]:
        """Return plain data that a new run takes from `self.data` or a hub, such as a vocabulary.

        It becomes `self.description`, and checkpoints store it.
        """
        return {}

    def compute_metrics(self, batch: TensorDict) -> dict[str, Tensor]:
        """Return the metrics of a validation or a test, each summed over the batch's examples."""
        return self.loss(batch)

    def summarize_metrics(self, means: dict[str, float]) -> dict[str, Any]:
        """Return the metrics to report, given the mean of each of `compute_metrics` over the examples."""
        return means

    @classmethod
    def load(cls, path: str | Path, trust: bool = False, trust_advice: str = "pass trust=True") -> Self:
        """Return the model that a checkpoint describes, on the CPU and ready for inference.

        Args:
            trust: Allow a checkpoint from elsewhere to import classes from outside pr2l.
            trust_advice: How the caller's user sets `trust`, for the error message.
        """
        checkpoint = read_checkpoint(expand_user_path(path))
        model_config = CheckpointMetadata.from_checkpoint(checkpoint).model_config
        if not trust:
            require_trusted(model_config, trust_advice, uses_env=False)
        # `instantiate_stored_settings` reports a class that cannot be imported.
        with suppress(ImportError, AttributeError, TypeError):
            stored_class = pkgutil.resolve_name(model_config["class_path"])
            require(
                issubclass(stored_class, cls), f"{path} holds a {stored_class.__name__}, not a {cls.__name__}"
            )
        model = instantiate_stored_settings(
            {"model": model_config}, f"a {cls.__name__} from {path}", model=cls
        ).model
        with torch.random.fork_rng(devices=[]):
            model._build_network(checkpoint)
        model.training_history = TrainingHistory.from_checkpoint(checkpoint)
        return model.eval().requires_grad_(False)

    def _build_network(self, checkpoint: dict[str, Any] | None) -> None:
        self.description = self.create_description() if checkpoint is None else _get_description(checkpoint)
        torch.manual_seed(derive_seed(self.seed, "weights"))
        self.network = self.build(pretrained=checkpoint is None)
        if checkpoint is not None:
            load_weights(self, checkpoint["state_dict"], "the checkpoint")

    @property
    def evaluates_on_data(self) -> bool:
        return True

    def check_data(self, data: LightningDataModule) -> None:
        require(
            isinstance(data, self.data_class),
            f"{type(self).__name__} needs a data section whose class_path names a {self.data_class.__name__}",
        )

    def prepare_dev_run(self, batch_count: int) -> None:
        self._max_example_count = batch_count * self.batch_size

    def configure_data(self, trainer: Trainer, stage: str, data: LightningDataModule) -> None:
        assert isinstance(data, Examples)
        splits: list[Split]
        if stage == "fit":
            splits = ["train", "validation"] if trainer.limit_val_batches else ["train"]
        else:
            splits = ["test"] if stage == "test" else ["validation"]
            # Reading a split may already load a model, so the output directory is checked first.
            require_test_outputs(get_results_directory(trainer, splits[0]), None)
        data.request = ExampleRequest(
            splits=splits,
            batch_size=self.batch_size,
            micro_batch_size=self.micro_batch_size,
            seed=self.seed,
            start_step=self.steps,
            checkpoint=self.initial_checkpoint,
            evaluated_path=None if stage == "fit" else self.checkpoint_path,
            max_example_count=self._max_example_count,
        )
        self.data = data

    def setup(self, stage: str) -> None:
        super().setup(stage)
        self._build_network(self.initial_checkpoint)
        self.initial_checkpoint = None

    def configure_optimizers(self) -> torch.optim.Optimizer:
        # Lightning cannot unscale the gradients of a fused optimizer before they are clipped.
        is_fused = self.trainer.precision != "16-mixed"
        return torch.optim.AdamW(
            self.trainable_parameters,
            self.updater.learning_rate,
            weight_decay=self.weight_decay,
            fused=is_fused,
        )

    def compute_learning_rate(self) -> float:
        warmup_factor = min((self.steps + 1) / (self.warmup_steps + 1), 1)
        return self.updater.compute_learning_rate(self.steps) * warmup_factor

    def training_step(self, stream: MicroBatchStream, *_: Any) -> None:
        self.updater.run_update(self, stream, self.loss, self.compute_learning_rate())

    def on_before_optimizer_step(self, optimizer: Any) -> None:
        self.updater.clip_gradients(self.trainable_parameters)

    # Lightning uses these two if `validate` or `test` follows `fit`, and is not given the data module again.
    def val_dataloader(self) -> DataLoader[MicroBatchStream]:
        return self.data.val_dataloader()

    def test_dataloader(self) -> DataLoader[MicroBatchStream]:
        return self.data.test_dataloader()

    def _count_local_examples(self, split: Split) -> int:
        return len(range(self.global_rank, len(self.data.get_split(split)), self.trainer.world_size))

    def _evaluate_split(self, stream: MicroBatchStream) -> dict[str, Any]:
        split = self.evaluation_split
        label = "Testing" if split == "test" else "Validating"
        local_count = self._count_local_examples(split)
        local_totals: dict[str, float] = {}
        torch.manual_seed(derive_seed(split, self.global_rank))
        with create_progress_bar(
            label, local_count, "examples", self.shows_progress, leave=split == "test", delay=1
        ) as bar:
            for micro_batch, batch in stream:
                for name, value in self.compute_metrics(batch.to(self.device)).items():
                    local_totals[name] = local_totals.get(name, 0) + float(value)
                bar.update(len(micro_batch.items))
        example_count = len(self.data.get_split(split))
        totals = sum_metrics(local_totals, self.ranks)
        return self.summarize_metrics({name: total / example_count for name, total in totals.items()})

    def run_validation(self, batch: MicroBatchStream) -> None:
        metrics = self._evaluate_split(batch)
        name, sign = self.selection_metric
        self.validation_score = [sign * metrics[name]]
        self.log_metrics(get_scalar_metrics(metrics, "validation"), [f"validation/{name}"])

    def _compute_example_digests(self, split: Split) -> list[str]:
        """Return a digest of each example of `split`, as the network receives it."""
        (stream,) = self.data.create_split_loader(split, micro_batch_size=1)
        local_count = self._count_local_examples(split)
        digests = []
        with create_progress_bar(
            "Indexing", local_count, "examples", self.shows_progress, leave=False, delay=2
        ) as bar:
            for _, example in stream:
                leaves = example.items(include_nested=True, leaves_only=True)
                digests.append(compute_checksum({str(key): tensor for key, tensor in leaves})[:16])
                bar.update()
        return [digest for shard in self.ranks.gather(digests) for digest in shard]

    def on_fit_start(self) -> None:
        # A resumed run has its examples in its history, unless an earlier release wrote the checkpoint.
        if not self.steps or not self.training_history.is_complete:
            self.training_history.add(
                [*self._compute_example_digests("train"), *self.data.list_start_digests()]
            )

    def evaluate_checkpoint(self, batch: MicroBatchStream) -> dict[str, float]:
        digests = self._compute_example_digests(self.evaluation_split)
        settings = {
            "model": self.run_config.get("model"),
            "data": self.run_config.get("data"),
            "precision": self.trainer.precision,
            "examples_digest": compute_checksum({}, "".join(sorted(digests))),
            # The examples' digest is comparable only between models that encode them alike.
            "description_digest": compute_checksum({}, json.dumps(self.description, default=str)),
        }
        self.results = {
            "format_version": RESULTS_FORMAT_VERSION,
            **self.describe_checkpoint(),
            "settings": to_stored_json(settings),
            "examples": len(digests),
            "seen_examples": self.training_history.count_seen(digests),
            "training_history_complete": self.training_history.is_complete,
            "measures": self._evaluate_split(batch),
        }
        if self.ranks.is_global_zero:
            write_results(self.results_directory, self.results)
        return get_scalar_metrics(self.results["measures"], self.evaluation_split)

    def on_save_checkpoint(self, checkpoint: dict[str, Any]) -> None:
        super().on_save_checkpoint(checkpoint)
        update_metadata(
            checkpoint, description=self.description, example_count=len(self.data.get_split("train"))
        )

    def on_load_checkpoint(self, checkpoint: dict[str, Any]) -> None:
        require(
            CheckpointMetadata.from_checkpoint(checkpoint).example_count == len(self.data.get_split("train")),
            "a resumed run cannot change its number of examples; start a new one with model.init_from",
        )


def _get_description(checkpoint: dict[str, Any]) -> dict[str, Any]:
    metadata = CheckpointMetadata.from_checkpoint(checkpoint)
    if metadata.description is None:
        raise InputError(
            f"expected a checkpoint of a Supervised model, got one of {metadata.model_class_path}"
        )
    return metadata.description
