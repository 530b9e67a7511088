"""What the two distillation algorithms share: the teacher, and the checks that the student fits it."""

from typing import Any

from lightning.pytorch import Trainer

from pr2l.artifacts.checkpoint_metadata import CheckpointMetadata, update_metadata
from pr2l.artifacts.training_history import TrainingHistory
from pr2l.config.constructor_arguments import convert_to_dataclass
from pr2l.deployment.teacher import Teacher, TeacherConfig, list_prompt_fields
from pr2l.errors import require
from pr2l.policies import Policy
from pr2l.training.agent_module import AgentModule


class StudentMixin(AgentModule):
    """An agent that is trained on another agent's actions. Only `fit` reads the teacher's checkpoint.

    Args:
        teacher: The agent to imitate.
    """

    teacher: Teacher

    def __init__(self, teacher: TeacherConfig, **kwargs: Any) -> None:
        super().__init__(**kwargs)
        self.teacher_config = convert_to_dataclass(TeacherConfig, teacher, "teacher")

    def prepare_stage(self, trainer: Trainer, stage: str, checkpoint: dict[str, Any] | None) -> None:
        super().prepare_stage(trainer, stage, checkpoint)
        if stage != "fit":
            return
        self.teacher = Teacher(self.teacher_config, trainer.strategy.root_device)
        self._check_teacher_settings()
        if checkpoint is None:
            # The student learns from whatever the teacher was trained on.
            teacher_history = TrainingHistory.from_checkpoint(self.teacher.checkpoint, starts_new_run=True)
            self.training_history.merge(teacher_history)
            self.training_history.pretraining[:0] = teacher_history.pretraining
        else:
            require(
                CheckpointMetadata.from_checkpoint(checkpoint).teacher_digest
                == self.teacher.metadata.weights_digest,
                f"a resumed run cannot change its teacher, but {self.teacher.path} has other weights than "
                "when the run started: name the earlier checkpoint, or distill into a new directory",
            )

    def _check_teacher_settings(self) -> None:
        require(
            self.action_chunk_size == self.teacher.action_chunk_size,
            f"model.action_chunk_size must be the teacher's, {self.teacher.action_chunk_size}; "
            f"got {self.action_chunk_size}",
        )
        student_fields = list_prompt_fields(self.feature_extractor.fingerprint())
        missing_fields = [
            name
            for name in list_prompt_fields(self.teacher.metadata.fingerprint)
            if name not in student_fields
        ]
        require(
            not missing_fields,
            f"the teacher's prompt has the fields {missing_fields}, which the student does not receive: "
            "add them to model.prompt, with an encoder that reads it, such as PixelsWithGoal",
        )

    def check_policy(self, policy: Policy) -> None:
        super().check_policy(policy)
        self.env_spec.require_same_inputs(self.teacher.env_spec, "the teacher")

    def on_save_checkpoint(self, checkpoint: dict[str, Any]) -> None:
        super().on_save_checkpoint(checkpoint)
        update_metadata(checkpoint, teacher_digest=self.teacher.metadata.weights_digest)
