from .dagger import DAgger as DAgger
from .offline_distillation import OfflineDistillation as OfflineDistillation
from .teacher import TeacherConfig as TeacherConfig
