"""The base class of agents. It builds the policy, describes it in checkpoints, and evaluates it."""

import logging
from collections.abc import Callable, Iterable, Mapping
from dataclasses import asdict, replace
from functools import partial
from typing import Any, ClassVar, NamedTuple, Self

import torch
from lightning.pytorch import Trainer
from torch import Tensor

from pr2l.agent import Agent, encode_observations, require_agent
from pr2l.artifacts.checkpoint_metadata import CheckpointMetadata, update_metadata
from pr2l.artifacts.checkpoints import check_fingerprint, load_policy_weights
from pr2l.config.constructor_arguments import convert_to_dataclass
from pr2l.data.start_digests import recover_start_digests
from pr2l.encoders import Encoder, FeatureExtractor, Pixels, PixelsWithGoal, Readout
from pr2l.encoders.goals import MAX_GOALS, format_goal, has_goal_codes
from pr2l.encoders.pca import PCA
from pr2l.encoders.reward_model import RewardConfig, RewardModel
from pr2l.envs.actor import Actor
from pr2l.envs.config import EnvConfig
from pr2l.envs.spec import EnvSpec, Observation
from pr2l.envs.vector.pool import EnvPool
from pr2l.errors import require, require_between
from pr2l.evaluation.config import EvaluationConfig
from pr2l.evaluation.evaluator import Evaluator
from pr2l.evaluation.metrics import Row, get_scalar_metrics, summarize_by_goal
from pr2l.evaluation.outputs import require_test_outputs
from pr2l.policies import DreamerPolicy, HeadedPolicy, Policy, PolicyShape, StudentPolicy
from pr2l.policies.normalizers import Moments
from pr2l.runtime.prompt_templates import insert_phrases
from pr2l.runtime.seeding import derive_seed
from pr2l.runtime.source_changes import require_same_encoder_source, require_same_env_source
from pr2l.runtime.source_digests import SourceDigests, compute_class_digests
from pr2l.training.base_module import BaseModule
from pr2l.training.policy_compatibility import require_same_outputs

MAX_ACTION_CHUNK_SIZE = 1000
_FIXED_ENV_SETTINGS = (
    "id",
    "factory",
    "kwargs",
    "split_kwargs",
    "max_episode_steps",
    "success_key",
    "success_above",
    "success_rule",
    "image_layout",
    "wrappers",
)

log = logging.getLogger(__name__)


class ObservationSource(NamedTuple):
    """An environment or a data set, with its first observation if that is available."""

    name: str
    env_spec: EnvSpec
    first_observation: Observation | None
    env_digests: SourceDigests | None = None

    @classmethod
    def from_pool(cls, pool: EnvPool) -> Self:
        observation = pool.episodes[pool.indices[0]].observation
        return cls(f"the {pool.split} environment", pool.env_spec, observation, pool.source_digests)


class AgentModule(BaseModule):
    """An agent: a frozen encoder and a trained policy that act in an environment.

    Args:
        env: The environment to train and evaluate in.
        encoder: The frozen model that converts frames to tokens.
        policy: The network that is trained on those tokens.
        prompt: The question to ask about each frame. `{name}` is filled from the observation or `info`.
            With a list, the policy receives the tokens of every question.
        phrases: Fixed texts for fields of the prompt, so that one prompt can suit several tasks.
        readout: Which of the encoder's tokens the policy receives. By default it receives all of them, with
            the layers concatenated along the token axis.
        evaluation: The episodes of validation and of the test.
        reward: A question whose probability of "yes" under the encoder is added to the reward, or replaces
            it. Logged returns, validation and the test keep the environment's reward.
        action_chunk_size: The number of consecutive actions that the policy predicts, and the environment
            executes, for each encoded observation.
        normalize_extras: Whether the policy standardizes its numeric extras, such as proprioception, with
            statistics that the checkpoint keeps. With null it does so if the actions are continuous.
    """

    fixed_on_resume: ClassVar[tuple[str, ...]] = (
        *BaseModule.fixed_on_resume,
        "policy",
        "reward",
        *(f"env.{name}" for name in _FIXED_ENV_SETTINGS),
    )
    # The base class of the policies that the algorithm can train.
    policy_class: ClassVar[type] = HeadedPolicy
    # Whether the algorithm learns from rewards, and so accepts `reward`.
    uses_rewards: ClassVar[bool] = False
    # Whether the algorithm accepts a Box action space, and an `action_chunk_size` above 1.
    supports_continuous_actions: ClassVar[bool] = False
    supports_action_chunks: ClassVar[bool] = False

    policy: Policy
    env_spec: EnvSpec
    # The number of outputs that the policy has for each action.
    quantiles = 1

    def __init__(
        self,
        env: EnvConfig,
        encoder: Encoder,
        policy: Callable[[PolicyShape], Policy],
        prompt: str | list[str] | None = None,
        phrases: dict[str, str] | None = None,
        readout: Readout | None = None,
        evaluation: EvaluationConfig | None = None,
        reward: RewardConfig | None = None,
        action_chunk_size: int = 1,
        normalize_extras: bool | None = None,
        **kwargs: Any,
    ) -> None:
        super().__init__(**kwargs)
        require_between(1, MAX_ACTION_CHUNK_SIZE, action_chunk_size=action_chunk_size)
        require(
            action_chunk_size == 1 or self.supports_action_chunks,
            f"{type(self).__name__} selects one action at a time: set model.action_chunk_size to 1",
        )
        self.action_chunk_size = action_chunk_size
        self.normalize_extras = normalize_extras
        self.env = convert_to_dataclass(EnvConfig, env, "env")
        readout = convert_to_dataclass(Readout, readout or {}, "readout")
        self.feature_extractor = FeatureExtractor(encoder, prompt, readout, phrases)
        self.evaluation = convert_to_dataclass(EvaluationConfig, evaluation or {}, "evaluation")
        self.reward_model: RewardModel | None = None
        if reward is not None:
            require(
                self.uses_rewards,
                f"{type(self).__name__} does not learn from rewards: set model.reward to null",
            )
            reward = convert_to_dataclass(RewardConfig, reward, "reward")
            self.reward_model = RewardModel(encoder, reward, phrases)
        self._create_policy = policy
        # The goals of training, if the policy cannot interpret others.
        self.known_goals: set[str] | None = set() if has_goal_codes(self.feature_extractor) else None
        self._resumed_env_digests: SourceDigests | None = None

    def open_training_source(self) -> ObservationSource:
        """Open the training environments or data, without loading the encoder."""
        raise NotImplementedError

    def check_policy(self, policy: Policy) -> None:
        """Reject a policy that these settings cannot train. `policy` is built before the encoder loads."""

    def prepare_features(self, source: ObservationSource) -> Tensor:
        """Make the training features available, and return one frame's [tokens, width] features."""
        return self._encode_first_observation(source)

    def describe_action_head(self) -> dict[str, Any]:
        """Return the `name` and the options of the policy's action head. Either can be omitted."""
        return {}

    def initialize_normalizers(self) -> None:
        """Set the statistics of a new policy. By default, the bounds of a Box are mapped to -1 and 1."""
        if self.policy.action_normalizer:
            nominal_range = self.env_spec.box_actions.compute_nominal_range()
            self.policy.action_normalizer.set_statistics(Moments(*map(torch.from_numpy, nominal_range)))

    def describe_acting_settings(self) -> dict[str, Any]:
        """Return the settings beyond the weights that change how the agent acts. `results.json` has them."""
        return {}

    def create_agent(self) -> Actor:
        greedy = self.evaluation.greedy
        agent = Agent(self.feature_extractor, self.policy.eval(), self.env_spec, greedy, self.known_goals)
        # An evaluation measures the success on unseen goals too, and reports which they are.
        agent.allows_unseen_goals = True
        return agent

    def record_goals(self, all_fields: Iterable[Mapping[str, str]]) -> None:
        """Add the goals of this rank's training observations to any `known_goals`. All ranks must call it."""
        if self.known_goals is None:
            return
        goals = {format_goal(self.feature_extractor, fields) for fields in all_fields}
        self.known_goals.update(*self.ranks.gather(goals))
        require(
            len(self.known_goals) <= MAX_GOALS,
            f"PixelsWithGoal accepts {MAX_GOALS:,} distinct prompts at most, but the fields of "
            f"{self.feature_extractor.template!r} have more values: pass a number through env.extras instead",
        )

    def _summarize_test(self, agent: Actor, rows: list[Row]) -> Row:
        summary = summarize_by_goal(rows)
        if isinstance(agent, Agent) and agent.known_goals is not None:
            summary["unseen_goals"] = sorted(set().union(*self.ranks.gather(agent.unseen_goals)))
        return summary

    @property
    def has_validation(self) -> bool:
        return bool(self.evaluation.validation_episodes and self.env.name)

    @property
    def frames_per_observation(self) -> int:
        """The number of encoded frames in an observation: one for each pair of an image and a prompt."""
        return self.env_spec.image_count * self.feature_extractor.prompt_count

    def pin_arguments(self, arguments: dict[str, Any]) -> None:
        if pinned := self.feature_extractor.encoder.get_pinned_arguments():
            arguments["encoder"]["init_args"] = arguments["encoder"].get("init_args", {}) | pinned

    def prepare_dev_run(self, batch_count: int) -> None:
        self.evaluation = replace(
            self.evaluation,
            episodes=min(self.evaluation.episodes, batch_count),
            validation_episodes=min(self.evaluation.validation_episodes, batch_count),
            num_envs=min(self.evaluation.num_envs, batch_count),
        )

    def prepare_stage(self, trainer: Trainer, stage: str, checkpoint: dict[str, Any] | None) -> None:
        super().prepare_stage(trainer, stage, checkpoint)
        encoder = self.feature_extractor.encoder
        encoder.set_default_device(trainer.strategy.root_device)
        if self.initial_checkpoint is None:
            return
        require_agent(self.initial_checkpoint)
        metadata = CheckpointMetadata.from_checkpoint(self.initial_checkpoint)
        check_fingerprint(metadata.fingerprint, self.feature_extractor.fingerprint())
        require_same_encoder_source(metadata.encoder_digests, encoder.source_digests)
        self.feature_extractor.pca = PCA(**metadata.pca) if metadata.pca else None
        if self.known_goals is not None:
            self.known_goals = set(metadata.known_goals or ())
        recover_start_digests(self.training_history, self.initial_checkpoint)
        if checkpoint is not None and stage == "fit":
            self._resumed_env_digests = metadata.env_digests
            self._require_same_reward_phrases(metadata.model_arguments.get("phrases") or {})

    def _require_same_reward_phrases(self, stored_phrases: dict[str, str]) -> None:
        """Reject a changed phrase of the reward's question, which the fingerprint does not contain."""
        if self.reward_model is None:
            return
        stored_template = insert_phrases(self.reward_model.config.question, stored_phrases)
        require(
            stored_template == self.reward_model.template,
            "a resumed run cannot change the phrases of model.reward.question: "
            f"{stored_template!r} -> {self.reward_model.template!r}",
        )

    def setup(self, stage: str) -> None:
        """Open the environments and check the settings. Only then load the encoder and build the policy."""
        super().setup(stage)
        is_training = stage == "fit"
        stored_spec = None
        if self.initial_checkpoint is not None:
            stored_spec = EnvSpec(**CheckpointMetadata.from_checkpoint(self.initial_checkpoint).interface)
        sources = self._open_sources(stage, stored_spec)
        self.env_spec = sources[0].env_spec.fill_missing_bounds(sources[-1].env_spec)
        if stored_spec and stored_spec.images is None:
            # A spec of format version 1 is kept, so that later checkpoints read observations as it does.
            self.env_spec = stored_spec
        require(
            self.supports_continuous_actions or not self.env_spec.is_continuous,
            f"{type(self).__name__} needs Discrete or MultiDiscrete actions, "
            f"but {sources[0].name} has a continuous (Box) action space",
        )
        self._check_sources(sources, stored_spec or self.env_spec)
        if is_training:
            self._check_reward_inputs(sources[0])
        if is_training and self.ranks.is_global_zero:
            log.info(sources[-1].env_spec.describe_inputs())
        self._check_policy_settings(is_training)
        if is_training or self.evaluates_on_data:
            example_tokens = self.prepare_features(sources[0])
        else:
            example_tokens = self._encode_first_observation(sources[0])
        self._build_policy(example_tokens)

    def _open_sources(self, stage: str, stored_spec: EnvSpec | None) -> list[ObservationSource]:
        """Return the stage's data or training environment, if any, and then its evaluation environment."""
        evaluation = self.evaluation
        if stage == "validate":
            require(evaluation.validation_episodes, "model.evaluation.validation_episodes is 0: raise it")
            evaluation = replace(evaluation, episodes=evaluation.validation_episodes)
        if stage != "fit":
            require_test_outputs(self.results_directory, None if self.evaluates_on_data else evaluation)
        if self.evaluates_on_data:
            return [self.open_training_source()]
        if stored_spec:
            self.env = self.env.adapt_to_spec(stored_spec)
        sources = []
        evaluation_env = self.env
        if stage == "fit":
            sources.append(self.open_training_source())
            evaluation_env = self.env.adapt_to_spec(sources[0].env_spec)
        if stage != "fit" or self.trainer.limit_val_batches:
            has_progress_bar = self.trainer.progress_bar_callback is not None
            self._evaluator = Evaluator(
                evaluation_env, evaluation, self.evaluation_split, self.ranks, has_progress_bar
            )
            self.resources.callback(self._evaluator.close)
            sources.append(ObservationSource.from_pool(self._evaluator.pool))
        return sources

    def _check_sources(self, sources: list[ObservationSource], expected_spec: EnvSpec) -> None:
        self._env_digests: SourceDigests = {}
        for source in sources:
            self._env_digests |= source.env_digests or {}
            expected_spec.require_same_inputs(source.env_spec, source.name)
            if source.first_observation:
                self.feature_extractor.format_prompts(source.first_observation.fields)
        require_same_env_source(self._resumed_env_digests, self._env_digests)
        self.feature_extractor.check_image_count(expected_spec.image_count)

    def _check_reward_inputs(self, source: ObservationSource) -> None:
        """Reject a reward question that needs a field or an image entry that the training source lacks."""
        if self.reward_model and source.first_observation:
            self.reward_model.format_question(source.first_observation.fields)
            self.reward_model.get_image_index(source.env_spec.image_counts)

    def _create_policy_shape(self, token_count: int, width: int, is_pixels: bool) -> PolicyShape:
        normalizes_extras = (
            self.env_spec.is_continuous if self.normalize_extras is None else self.normalize_extras
        )
        return PolicyShape(
            tokens=token_count,
            width=width,
            is_pixels=is_pixels,
            extras=self.env_spec.extras_size,
            action_counts=self.env_spec.action_counts,
            quantiles=self.quantiles,
            extra_shapes=self.env_spec.extra_shapes,
            images=self.frames_per_observation,
            continuous_size=self.env_spec.action_size if self.env_spec.is_continuous else 0,
            action_chunk_size=self.action_chunk_size,
            action_head=self.describe_action_head(),
            normalized_extras=self.env_spec.numeric_extra_keys if normalizes_extras else [],
        )

    def _check_policy_settings(self, is_training: bool) -> None:
        """Build the policy for small placeholder features, which needs no encoder."""
        encoder = self.feature_extractor.encoder
        is_pixels = isinstance(encoder, Pixels)
        shape = self._create_policy_shape(token_count=64, width=192, is_pixels=is_pixels)
        policy = self._create_policy(shape)
        require(
            isinstance(encoder, PixelsWithGoal) or not isinstance(policy, StudentPolicy),
            f"StudentPolicy needs the PixelsWithGoal encoder; got {type(encoder).__name__}",
        )
        if self.initial_checkpoint is not None:
            require_same_outputs(self.initial_checkpoint, shape, policy)
        readout = self.feature_extractor.readout
        keeps_whole_prompts = "prompt" in readout.keep and not readout.last_text_tokens
        if self.feature_extractor.prompt_count > 1 and keeps_whole_prompts:
            require(
                not isinstance(policy, DreamerPolicy),
                "DreamerPolicy needs the same number of tokens for each entry of model.prompt: "
                "set readout.last_text_tokens, or remove prompt from readout.keep",
            )
        if is_training:
            require(
                isinstance(policy, self.policy_class),
                f"{type(self).__name__} cannot train a {type(policy).__name__}",
            )
            self.check_policy(policy)

    def _encode_first_observation(self, source: ObservationSource) -> Tensor:
        assert source.first_observation is not None
        return encode_observations(self.feature_extractor, [source.first_observation])[0].tokens

    def _build_policy(self, example_tokens: Tensor) -> None:
        self.policy_shape = self._create_policy_shape(
            len(example_tokens), example_tokens.shape[-1], is_pixels=example_tokens.dtype == torch.uint8
        )
        torch.manual_seed(derive_seed(self.seed, "weights"))
        self.policy = self._create_policy(self.policy_shape)
        if self.initial_checkpoint is None:
            self.policy.load_pretrained_weights()
            self.initialize_normalizers()
        else:
            load_policy_weights(self.policy, self.initial_checkpoint)
        self.initial_checkpoint = None

    def on_save_checkpoint(self, checkpoint: dict[str, Any]) -> None:
        super().on_save_checkpoint(checkpoint)
        pca = self.feature_extractor.pca
        update_metadata(
            checkpoint,
            fingerprint=self.feature_extractor.fingerprint(),
            pca=pca.state_dict() if pca else None,
            interface=asdict(self.env_spec),
            policy_shape=asdict(self.policy_shape),
            greedy=self.evaluation.greedy,
            encoder_digests=self.feature_extractor.encoder.source_digests,
            env_digests=self._env_digests,
        )
        if self.known_goals is not None:
            update_metadata(checkpoint, known_goals=sorted(self.known_goals))

    def val_dataloader(self) -> list[int]:
        """Return one placeholder batch, whose step runs all episodes of the evaluation."""
        return [0]

    test_dataloader = val_dataloader

    def run_validation(self, batch: Any) -> None:
        summary = self._evaluator.validate(self.create_agent())
        self.feature_extractor.encoder.release_memory()
        self.validation_score = [summary[name] or 0.0 for name in ("success_rate", "mean_return")]
        self.log_metrics(get_scalar_metrics(summary, "validation"), ["validation/success_rate"])

    def describe_actor(self) -> dict[str, Any]:
        """Return all settings besides the weights that affect the agent's actions."""
        return {
            "features": self.feature_extractor.fingerprint(),
            "encoder_digests": self.feature_extractor.encoder.source_digests,
            "policy": self.run_config.get("model", {}).get("init_args", {}).get("policy"),
            "policy_digests": compute_class_digests(type(self.policy)),
            **self.describe_acting_settings(),
        }

    def evaluate_checkpoint(self, batch: Any) -> dict[str, float]:
        description = self.describe_checkpoint() | {"env": self.env.name} | self.describe_acting_settings()
        agent = self.create_agent()
        self.results = self._evaluator.test(
            agent,
            self.results_directory,
            description,
            self.describe_actor(),
            partial(self._summarize_test, agent),
            self.training_history,
            # The rows of a stopped test do not say which goals were unseen.
            is_resumable=self.known_goals is None,
        )
        self.feature_extractor.encoder.release_memory()
        return get_scalar_metrics(self.results, self.evaluation_split)
