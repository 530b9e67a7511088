"""The perception model, which predicts depth and semantic segmentation from one frame."""

from collections.abc import Sequence
from typing import Any, ClassVar, Literal

import numpy as np
import torch
import torch.nn.functional as F
from tensordict import TensorDict
from torch import Tensor, nn

from pr2l.algorithms.supervised import Supervised
from pr2l.envs.alfred.vocabulary import CLASSES
from pr2l.errors import InputError, require, require_between
from pr2l.lebp.perception.frames import HouseholdFrames
from pr2l.lebp.perception.network import FeaturePyramid
from pr2l.runtime.extras import import_extra
from pr2l.runtime.progress import create_progress_bar

Target = Literal["depth", "segmentation"]
_MIN_DEPTH = 0.1
_LOSS_WEIGHTS = {"depth_loss": 4, "segmentation_loss": 1}
# A pixel whose most probable class has at most this probability is labeled as background.
_CONFIDENCE_THRESHOLD = 0.6
# A class's loss weight is its inverse frequency to this power.
_CLASS_WEIGHT_EXPONENT = 0.4
_COUNTING_BATCH_SIZE = 64
_IGNORE_INDEX = -100


def _resize_nearest(images: Tensor, size: Sequence[int]) -> Tensor:
    """Resize [batch, height, width] without interpolation, which would blend depths and class IDs."""
    return F.interpolate(images[:, None].float(), tuple(size))[:, 0]


def _count_class_pixels(predicted: Tensor, expected: Tensor) -> dict[str, Tensor]:
    """Return each class's ground-truth area, intersection and union in pixels, omitting absent classes."""
    intersections = predicted[predicted == expected].bincount(minlength=len(CLASSES))
    areas = expected.bincount(minlength=len(CLASSES))
    unions = predicted.bincount(minlength=len(CLASSES)) + areas - intersections
    counts = {f"area/{class_id}": areas[class_id] for class_id in areas.nonzero().ravel().tolist()}
    for class_id in unions.nonzero().ravel().tolist():
        counts[f"intersection/{class_id}"] = intersections[class_id]
        counts[f"union/{class_id}"] = unions[class_id]
    return counts


class Perception(Supervised):
    """Predicts depth, semantic segmentation or both from one frame, with a pretrained backbone.

    Args:
        targets: What to predict: `depth`, `segmentation` or both. The paper trains one model for each;
            a single model for both costs half as much.
        backbone: Name of a convolutional network in timm.
        levels: Number of the backbone's stages that the feature pyramid uses, from the first.
        width: Channel count of the feature pyramid.
        optimizer: The optimizer, `adamw` or `sgd`. SGD uses a momentum of 0.9.
    """

    fixed_on_resume: ClassVar[tuple[str, ...]] = (
        *Supervised.fixed_on_resume,
        *("targets", "backbone", "levels", "width", "optimizer"),
    )
    data_class = HouseholdFrames
    # The network has one logit per class that occurs in the training data.
    _class_id_by_logit: Tensor
    _logit_by_class_id: Tensor
    _class_weights: Tensor

    def __init__(
        self,
        targets: list[Target],
        backbone: str = "resnet18.a1_in1k",
        levels: int = 5,
        width: int = 64,
        optimizer: Literal["adamw", "sgd"] = "adamw",
        **kwargs: Any,
    ) -> None:
        super().__init__(**kwargs)
        require(targets, "targets must contain depth, segmentation or both")
        require_between(1, 4096, levels=levels, width=width)
        self.targets = targets
        self._backbone_name = backbone
        self._level_count = levels
        self._width = width
        self._optimizer_name = optimizer

    def _count_training_pixels(self) -> np.ndarray:
        """Return the number of training pixels of each class."""
        frames = self.data.get_split("train")
        counts = np.zeros(len(CLASSES))
        with create_progress_bar(
            "Counting classes", len(frames), "frames", self.shows_progress, leave=False, delay=2
        ) as bar:
            for start in range(0, len(frames), _COUNTING_BATCH_SIZE):
                class_ids = self.data.collate(frames[start : start + _COUNTING_BATCH_SIZE])["classes"]
                counts += np.bincount(class_ids.ravel(), minlength=len(CLASSES))
                bar.update(len(class_ids))
        return counts

    def create_description(self) -> dict[str, Any]:
        """Return the classes in the training frames, with loss weights that partly offset their imbalance."""
        if "segmentation" not in self.targets:
            return {"classes": [], "weights": []}
        counts = self._count_training_pixels()
        class_ids = np.flatnonzero(counts)
        weights = (counts.max() / counts[class_ids]) ** _CLASS_WEIGHT_EXPONENT
        return {"classes": [CLASSES[class_id] for class_id in class_ids], "weights": weights.tolist()}

    def build(self, pretrained: bool) -> nn.Module:
        timm = import_extra("timm", "Perception")
        try:
            backbone = timm.create_model(
                self._backbone_name,
                pretrained=pretrained,
                features_only=True,
                out_indices=range(self._level_count),
            )
        except (RuntimeError, OSError, IndexError, AssertionError) as error:
            raise InputError(
                f"cannot load {self._level_count} levels of {self._backbone_name!r}: {error}"
            ) from error
        class_ids = [CLASSES.index(name) for name in self.description["classes"]]
        logit_indices = torch.full((len(CLASSES),), _IGNORE_INDEX)
        logit_indices[class_ids] = torch.arange(len(class_ids))
        self._class_id_by_logit = nn.Buffer(torch.tensor(class_ids, dtype=torch.long), persistent=False)
        self._logit_by_class_id = nn.Buffer(logit_indices, persistent=False)
        self._class_weights = nn.Buffer(torch.tensor(self.description["weights"]), persistent=False)
        return FeaturePyramid(backbone, self._width, output_channels=1 + len(class_ids))

    def configure_optimizers(self) -> torch.optim.Optimizer:
        if self._optimizer_name == "sgd":
            return torch.optim.SGD(
                self.trainable_parameters,
                self.updater.learning_rate,
                momentum=0.9,
                weight_decay=self.weight_decay,
            )
        return super().configure_optimizers()

    def _run_network(self, rgb: Tensor, floor_depth: Tensor) -> tuple[Tensor, Tensor]:
        """Return the log depth and the class logits. The network predicts depth relative to `floor_depth`."""
        log_floor_depth = floor_depth.float().log()
        outputs = self.network(rgb, log_floor_depth)
        return outputs[:, 0] + _resize_nearest(log_floor_depth, outputs.shape[2:]), outputs[:, 1:]

    def _compare_with_labels(self, batch: TensorDict, log_depth: Tensor, logits: Tensor) -> dict[str, Tensor]:
        """Return each loss, averaged over pixels and summed over frames."""
        size = log_depth.shape[1:]
        pixel_losses = {}
        if "depth" in self.targets:
            true_depth = _resize_nearest(batch["depth"], size).clamp(min=_MIN_DEPTH)
            pixel_losses["depth_loss"] = (log_depth - true_depth.log()).abs()
        if "segmentation" in self.targets:
            labels = self._logit_by_class_id[_resize_nearest(batch["classes"], size).long()]
            pixel_losses["segmentation_loss"] = F.cross_entropy(
                logits, labels, self._class_weights, ignore_index=_IGNORE_INDEX, reduction="none"
            )
        losses = {name: loss.mean(dim=(1, 2)).sum() for name, loss in pixel_losses.items()}
        total_loss = torch.stack([_LOSS_WEIGHTS[name] * loss for name, loss in losses.items()]).sum()
        return losses | {"loss": total_loss}

    def loss(self, batch: TensorDict) -> dict[str, Tensor]:
        # Augment with a random horizontal flip.
        if torch.rand(()) < 0.5:
            batch = batch.select("rgb", "depth", "classes", "floor").apply(lambda images: images.flip(2))
        return self._compare_with_labels(batch, *self._run_network(batch["rgb"], batch["floor"]))

    def _decode_outputs(self, log_depth: Tensor, logits: Tensor, size: Sequence[int]) -> dict[str, Tensor]:
        """Convert the network's outputs to `depth` in meters and `classes` as IDs, both of `size`."""
        predictions = {}
        if "depth" in self.targets:
            predictions["depth"] = _resize_nearest(log_depth.exp(), size)
        if "segmentation" in self.targets:
            confidence, logit_index = logits.permute(0, 2, 3, 1).softmax(dim=-1).max(dim=-1)
            class_ids = self._class_id_by_logit[logit_index] * (confidence > _CONFIDENCE_THRESHOLD)
            predictions["classes"] = _resize_nearest(class_ids, size).long()
        return predictions

    @torch.inference_mode()
    def predict(self, rgb: np.ndarray, floor: np.ndarray, bfloat16: bool = False) -> dict[str, np.ndarray]:
        """Return `depth`, `classes` or both, each as [batch, height, width].

        Args:
            rgb: The uint8 [batch, height, width, 3] frames.
            floor: The result of `CameraModel.compute_floor_depth` for each frame.
            bfloat16: Run the network under bfloat16 autocast.
        """
        with torch.autocast(self.device.type, torch.bfloat16, enabled=bfloat16):
            log_depth, logits = self._run_network(
                torch.from_numpy(rgb).to(self.device), torch.from_numpy(floor).to(self.device)
            )
        predictions = self._decode_outputs(log_depth, logits, floor.shape[1:])
        return {name: prediction.cpu().numpy() for name, prediction in predictions.items()}

    def compute_metrics(self, batch: TensorDict) -> dict[str, Tensor]:
        log_depth, logits = self._run_network(batch["rgb"], batch["floor"])
        metrics = self._compare_with_labels(batch, log_depth, logits)
        predictions = self._decode_outputs(log_depth, logits, batch["floor"].shape[1:])
        if "depth" in predictions:
            errors = predictions["depth"] / batch["depth"].float().clamp(min=_MIN_DEPTH) - 1
            metrics["depth_relative_error"] = errors.abs().mean(dim=(1, 2)).sum()
        if "classes" in predictions:
            metrics |= _count_class_pixels(predictions["classes"].ravel(), batch["classes"].long().ravel())
        return metrics

    def summarize_metrics(self, means: dict[str, float]) -> dict[str, Any]:
        """Replace the pixel counts by the intersection over union of each class in the ground truth."""
        metrics: dict[str, Any] = {name: mean for name, mean in means.items() if "/" not in name}
        iou_by_class = {
            name or "Other": means[f"intersection/{class_id}"] / means[f"union/{class_id}"]
            for class_id, name in enumerate(CLASSES)
            if f"area/{class_id}" in means
        }
        if iou_by_class:
            metrics["mean_iou"] = float(np.mean(list(iou_by_class.values())))
            metrics["iou"] = iou_by_class
        return metrics
