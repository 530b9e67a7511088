from .single import EncodeObservation as EncodeObservation
from .stable_baselines import VecEncodeObservation as VecEncodeObservation
from .transform import EncoderTransform as EncoderTransform
from .vector import EncodeVectorObservation as EncodeVectorObservation
