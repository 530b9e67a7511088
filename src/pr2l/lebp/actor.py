"""LEBP as an `Actor`, which connects a planner, a perceiver and the binding policy."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import partial

from pr2l.envs.actor import ActorOutput
from pr2l.envs.alfred.household import Action
from pr2l.envs.alfred.vocabulary import PORTABLE
from pr2l.envs.config import EnvConfig
from pr2l.envs.spec import Observation
from pr2l.errors import require
from pr2l.lebp.control.binding import BindingPolicy
from pr2l.lebp.control.commands import Behavior
from pr2l.lebp.language.plan_text import format_steps, parse_plan
from pr2l.lebp.language.plans import TYPES_WITH_DOORS, Plan
from pr2l.lebp.mapping.belief import Belief, PerceptionOutput
from pr2l.lebp.mapping.geometry import CameraModel
from pr2l.lebp.mapping.rendering import render_map

# A function from an episode's text fields and the observed object types to a plan.
Planner = Callable[[dict[str, str], frozenset[str]], Plan]
# A function from observations and the camera's pitch in each to their depth and segmentation.
Perceiver = Callable[[Sequence[Observation], Sequence[int]], list[PerceptionOutput]]


def read_ground_truth_plan(fields: dict[str, str], observed_types: frozenset[str]) -> Plan:
    """Return the environment's ground-truth plan. This is a `Planner`."""
    return parse_plan(fields["true_plan"], "the true plan", check_preconditions=False)


def create_language_planner(predict_plan: Callable[[str, frozenset[str], frozenset[str]], Plan]) -> Planner:
    """Return a planner that calls `predict_plan`, which has the signature of `LanguageExpectation.expect`."""

    def create_plan(fields: dict[str, str], observed_types: frozenset[str]) -> Plan:
        # Any portable object may be behind a door. A plan also needs at least one portable object.
        may_hide_objects = observed_types & TYPES_WITH_DOORS or not observed_types & PORTABLE
        hidden_types = PORTABLE if may_hide_objects else frozenset()
        return predict_plan(fields["instructions"], observed_types, hidden_types)

    return create_plan


def read_ground_truth_perception(
    observations: Sequence[Observation], pitches: Sequence[int]
) -> list[PerceptionOutput]:
    """Return the simulator's depth and segmentation. This is a `Perceiver`."""
    return [
        PerceptionOutput(*(observation.arrays[name] for name in PerceptionOutput._fields))
        for observation in observations
    ]


def configure_household_env(env: EnvConfig) -> EnvConfig:
    """Return `env` with the observation entries and measures that LEBP reads."""
    return replace(
        env,
        extras=[],
        image_key="rgb",
        arrays=[*PerceptionOutput._fields, "failed"],
        measures=["conditions_met", "conditions", "failed_actions"],
    )


def get_camera_model(observation: Observation) -> CameraModel:
    """Return the camera calibration that a household environment reports."""
    fields = observation.fields
    return CameraModel(len(observation.rgb), float(fields["field_of_view"]), float(fields["camera_height"]))


def _describe_progress(policy: BindingPolicy) -> str:
    index = policy.active_step_index
    if index is None:
        return "exploring"
    return f"{index + 1}/{len(policy.plan)} {format_steps(policy.plan)[index]}"


@dataclass
class EpisodeState:
    """The state of one episode. `policy` and `commands` are created at its first observation."""

    seed: int
    policy: BindingPolicy | None = None
    commands: Behavior[None] | None = None
    last_action: Action = Action.Stop


class LEBP:
    """An `Actor` for an environment whose config comes from `configure_household_env`.

    Args:
        planner: Creates each episode's plan. By default it is the ground-truth plan.
        perceiver: Computes depth and segmentation. By default they come from the simulator.
        exploration_steps: The maximum number of steps of exploration before the plan is created.
    """

    def __init__(
        self,
        planner: Planner = read_ground_truth_plan,
        perceiver: Perceiver = read_ground_truth_perception,
        exploration_steps: int = 400,
    ) -> None:
        self._planner = planner
        self._perceiver = perceiver
        self._exploration_steps = exploration_steps

    def init_state(self, seed: int) -> EpisodeState:
        """Return the state of a new episode."""
        return EpisodeState(seed)

    def _update_pose(self, observation: Observation, state: EpisodeState) -> int:
        """Record the outcome of the last action, or start the episode. Return the camera's pitch."""
        if state.policy:
            state.policy.belief.record_action(state.last_action, bool(observation.arrays["failed"]))
        else:
            require(
                "first_pitch" in observation.fields,
                "LEBP needs an environment of household tasks, such as pr2l/HouseChores-v0 or pr2l/Alfred-v0",
            )
            belief = Belief(get_camera_model(observation), int(observation.fields["first_pitch"]))
            create_plan = partial(self._planner, observation.fields)
            state.policy = BindingPolicy(belief, create_plan, self._exploration_steps)
            state.commands = state.policy.run_episode()
        return state.policy.belief.pose.pitch

    def select_actions(
        self, observations: Sequence[Observation], states: Sequence[EpisodeState]
    ) -> list[ActorOutput]:
        """Select the next action of each episode, and update `states` in place."""
        pitches = list(map(self._update_pose, observations, states))
        outputs = []
        for state, perception_output in zip(states, self._perceiver(observations, pitches), strict=True):
            assert state.policy and state.commands
            state.policy.belief.record_frame(perception_output)
            action, mask = next(state.commands)
            state.last_action = action
            caption = f"{_describe_progress(state.policy)}: {action.name}"
            render_panel = partial(render_map, state.policy.belief, state.policy.target)
            outputs.append(ActorOutput([int(action)], caption, mask, render_panel))
        return outputs
