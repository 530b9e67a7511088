"""The binding policy, which explores, requests a plan, and executes its sub-steps in order."""

from collections.abc import Callable

from pr2l.envs.alfred.household import Action
from pr2l.lebp.control.commands import Behavior, Command
from pr2l.lebp.control.execution import ExecutionContext, StepExecutor
from pr2l.lebp.control.exploration import COARSE_RANGE
from pr2l.lebp.language.plans import Plan, Verb
from pr2l.lebp.mapping.belief import Belief
from pr2l.lebp.mapping.object_memory import Location


class BindingPolicy:
    """Controls one episode.

    A `GO` step before a manipulation is not executed by itself. It says where to search first, and the
    agent navigates directly to the manipulation's object.

    Args:
        create_plan: A function from the observed object types to the plan.
        exploration_steps: The maximum number of steps of exploration before the plan is created.
    """

    def __init__(
        self, belief: Belief, create_plan: Callable[[frozenset[str]], Plan], exploration_steps: int
    ) -> None:
        self.belief = belief
        self.plan: Plan = ()
        self._context = ExecutionContext(belief)
        self._create_plan = create_plan
        self._exploration_steps = exploration_steps
        self._step_index = 0

    @property
    def target(self) -> Location | None:
        """The location that the agent is currently working toward."""
        return self._context.target

    @property
    def active_step_index(self) -> int | None:
        """The index of the sub-step in progress, or None during the initial exploration."""
        if not self.plan:
            return None
        is_navigating = self._context.manipulator.is_navigating and not self.belief.is_door_open
        if is_navigating and self._is_merged_with_next(self._step_index - 1):
            return self._step_index - 1
        return self._step_index

    def _is_merged_with_next(self, index: int) -> bool:
        """Return whether step `index` is a `GO` that a manipulation follows."""
        if not 0 <= index < len(self.plan) - 1:
            return False
        return self.plan[index].verb == Verb.GO and self.plan[index + 1].verb != Verb.GO

    def run_episode(self) -> Behavior[None]:
        """Yield the episode's commands. The last is `Stop`, after the plan or its first failed step."""
        explorer = self._context.explorer
        yield from explorer.scan_surroundings()
        yield from explorer.explore_until(
            lambda: self.belief.step_count >= self._exploration_steps, COARSE_RANGE
        )
        self.plan = self._create_plan(self.belief.get_observed_types())
        destination = None
        for index, step in enumerate(self.plan):
            self._step_index = index
            if step.verb == Verb.GO:
                destination = step.target
            if self._is_merged_with_next(index):
                continue
            if not (yield from StepExecutor(self._context, step, destination).execute()):
                break
        yield Command(Action.Stop)
