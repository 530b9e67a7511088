from .actor import LEBP as LEBP
from .language.instructions import AlfredInstructions as AlfredInstructions
from .language.model import LanguageExpectation as LanguageExpectation
from .perception.frames import HouseholdFrames as HouseholdFrames
from .perception.model import Perception as Perception
