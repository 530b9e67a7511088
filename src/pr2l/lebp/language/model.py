"""The language expectation model, which predicts a plan from instructions and a room's objects."""

from collections.abc import Collection, Sequence
from itertools import compress
from typing import Any, ClassVar

import numpy as np
import torch
import torch.nn.functional as F
from tensordict import TensorDict
from torch import Tensor, nn
from transformers import AutoConfig, AutoTokenizer, BartConfig, BartModel, DynamicCache, EncoderDecoderCache

from pr2l.algorithms.supervised import Supervised
from pr2l.encoders.loading.source import ModelSource
from pr2l.envs.alfred.vocabulary import LAMPS, OBJECT_TYPES, PORTABLE
from pr2l.errors import require, require_between
from pr2l.lebp.language import grammar
from pr2l.lebp.language.bart import PlanBart, PriorMode
from pr2l.lebp.language.instructions import AlfredInstructions, InstructionExample
from pr2l.lebp.language.plans import ALL_OBJECT_TYPES, Plan, Step, remove_navigation
from pr2l.lebp.language.tokenizer import PADDING_ID, InstructionTokenizer
from pr2l.runtime.intervals import compute_wilson_interval


def _list_verbs(plan: Plan) -> list[str]:
    return [step.verb for step in plan]


def compute_exact_matches(predicted: Plan, expected: Plan) -> dict[str, bool]:
    """Return whether two plans match exactly: in verbs or in whole steps, without or with navigation."""
    predicted_manipulations = remove_navigation(predicted)
    expected_manipulations = remove_navigation(expected)
    return {
        "steps": _list_verbs(predicted_manipulations) == _list_verbs(expected_manipulations),
        "steps_and_objects": predicted_manipulations == expected_manipulations,
        "steps_with_navigation": _list_verbs(predicted) == _list_verbs(expected),
        "steps_and_objects_with_navigation": list(predicted) == list(expected),
    }


def _count_exact_matches(predicted: Sequence[Plan], expected: Sequence[Plan]) -> dict[str, Tensor]:
    matches = list(map(compute_exact_matches, predicted, expected))
    return {name: torch.tensor(sum(match[name] for match in matches)) for name in matches[0]}


def _compute_tagging_loss(logits: Tensor, tags: Tensor) -> Tensor:
    """Return the cross-entropy of each token's verb and target, averaged per example and then summed."""
    is_object = torch.arange(logits.shape[-1], device=logits.device) >= grammar.FIRST_OBJECT_ID
    verb_losses = F.cross_entropy(
        logits.masked_fill(is_object, -torch.inf).mT, tags[..., 0], reduction="none"
    )
    object_losses = F.cross_entropy(
        logits.masked_fill(~is_object, -torch.inf).mT, tags[..., 1], reduction="none"
    )
    tagged_count = (tags[..., :1] != PADDING_ID).sum(dim=1).clamp(min=1)
    return ((verb_losses + object_losses) / tagged_count).sum()


class LanguageExpectation(Supervised):
    """A BART that is fine-tuned to generate plans. Decoding is constrained to plans that fit the room.

    Args:
        model: Name of a BART model on the Hugging Face Hub, or a local directory.
        two_networks: Use one BART for the verbs and another for the objects, as the paper does.
        prior: How the encoder reads the room's objects: `tokens` appends one token per object, as the paper
            does, and `sum` adds the sum of their embeddings to the first token.
        encoder_layers: Number of pretrained encoder layers to keep, from the first. With null all are kept.
        decoder_layers: Number of pretrained decoder layers to keep, from the first. With null all are kept.
        train_embeddings: Also train the encoder's subword embeddings.
        dropout: Dropout probability, which replaces all dropout rates of the pretrained model.
        tagging_weight: Weight of an auxiliary loss in which each input token predicts the step that its
            sentence describes.
    """

    fixed_on_resume: ClassVar[tuple[str, ...]] = (
        *Supervised.fixed_on_resume,
        *("model", "two_networks", "prior", "encoder_layers", "decoder_layers", "train_embeddings"),
    )
    data_class = AlfredInstructions
    selection_metric = ("steps_and_objects", 1)
    # A list of `PlanBart`s. With two, they generate alternate tokens.
    network: Any

    def __init__(
        self,
        model: str = "facebook/bart-base",
        two_networks: bool = False,
        prior: PriorMode = "tokens",
        encoder_layers: int | None = None,
        decoder_layers: int | None = None,
        train_embeddings: bool = True,
        dropout: float = 0.1,
        tagging_weight: float = 0.0,
        **kwargs: Any,
    ) -> None:
        super().__init__(**kwargs)
        require_between(1, 1000, encoder_layers=encoder_layers, decoder_layers=decoder_layers)
        require_between(0, 1, dropout=dropout)
        require_between(0, 1000, tagging_weight=tagging_weight)
        self._model_name = model
        self._network_count = 2 if two_networks else 1
        self._prior_mode = prior
        self._max_layer_counts = {"encoder_layers": encoder_layers, "decoder_layers": decoder_layers}
        self._train_embeddings = train_embeddings
        self._tagging_weight = tagging_weight
        self._dropout_rates = dict.fromkeys(("dropout", "attention_dropout", "activation_dropout"), dropout)

    def create_description(self) -> dict[str, Any]:
        """Return the model's config and tokenizer, so that loading a checkpoint needs no Hub access."""
        self._source = ModelSource.find(self._model_name, None)
        config = self._source.load(AutoConfig)
        require(
            isinstance(config, BartConfig),
            f"{self._model_name!r} is a {config.model_type!r} model, not a BART",
        )
        tokenizer_json = self._source.load(AutoTokenizer).backend_tokenizer.to_str()
        return {"config": config.to_dict(), "tokenizer": tokenizer_json, "source": self._source.identity}

    def _build_bart(self, pretrained: bool) -> PlanBart:
        config = self.description["config"] | self._dropout_rates
        for name, max_count in self._max_layer_counts.items():
            if max_count is not None:
                config[name] = min(config[name], max_count)
        if pretrained:
            bart = self._source.load(BartModel, dtype=torch.float32, **self._dropout_rates)
            del bart.encoder.layers[config["encoder_layers"] :]
            del bart.decoder.layers[config["decoder_layers"] :]
        else:
            bart = BartModel(BartConfig.from_dict(config))
        bart.encoder.embed_tokens.requires_grad_(self._train_embeddings)
        network = PlanBart(bart, self.tokenizer.encode_text, self._prior_mode)
        network.tagger.requires_grad_(self._tagging_weight > 0)
        return network

    def build(self, pretrained: bool) -> nn.Module:
        max_positions = self.description["config"]["max_position_embeddings"]
        self.tokenizer = InstructionTokenizer(self.description["tokenizer"], max_positions)
        return nn.ModuleList(self._build_bart(pretrained) for _ in range(self._network_count))

    def setup(self, stage: str) -> None:
        super().setup(stage)
        self.data.encode_batch = self.tokenizer.encode_batch

    def loss(self, batch: TensorDict) -> dict[str, Tensor]:
        labels = batch["plan"]
        tags = batch["tags"]
        decoder_input_ids = F.pad(labels[:, :-1], (1, 0), value=grammar.END_ID)
        # The softmax covers the tokens that the grammar allows, and the label: a few of ALFRED's plans
        # violate the grammar.
        token_masks = batch["choices"].scatter(2, labels.clamp(min=0)[..., None], True)
        planning_loss = labels.new_zeros((), dtype=torch.float32)
        tagging_loss = torch.zeros_like(planning_loss)
        for network_index, bart in enumerate(self.network):
            encoder_states, attention_mask = bart.encode_inputs(batch["words"], batch["room"])
            logits = bart.compute_next_token_logits(decoder_input_ids, encoder_states, attention_mask)
            logits = logits.masked_fill(~token_masks, -torch.inf)
            positions = slice(network_index, None, self._network_count)
            cross_entropy = F.cross_entropy(logits[:, positions].mT, labels[:, positions], reduction="sum")
            planning_loss = planning_loss + cross_entropy
            if self._tagging_weight:
                tag_logits = bart.compute_tag_logits(encoder_states[:, : tags.shape[1]])
                tagging_loss = tagging_loss + _compute_tagging_loss(tag_logits, tags)
        total_loss = planning_loss + self._tagging_weight * tagging_loss
        return {"loss": total_loss, "planning": planning_loss, "tagging": tagging_loss}

    def _generate_plans(self, batch: TensorDict, allowed_types: Sequence[frozenset[str]]) -> list[list[Step]]:
        """Decode greedily among the tokens that the grammar allows for each example's `allowed_types`."""
        encoder_outputs = [bart.encode_inputs(batch["words"], batch["room"]) for bart in self.network]
        caches = [EncoderDecoderCache(DynamicCache(), DynamicCache()) for _ in self.network]
        partial_plans = [grammar.PartialPlan(object_types) for object_types in allowed_types]
        generated_ids = torch.full((len(partial_plans), 1), grammar.END_ID, device=self.device)
        while not all(plan.is_finished for plan in partial_plans):
            network_index = (generated_ids.shape[1] - 1) % self._network_count
            # A network's cache lacks the tokens that were generated since its previous call.
            uncached_ids = generated_ids[:, -self._network_count :]
            logits = self.network[network_index].compute_next_token_logits(
                uncached_ids, *encoder_outputs[network_index], caches[network_index]
            )
            token_masks = torch.from_numpy(np.stack([plan.get_token_mask() for plan in partial_plans]))
            next_ids = logits[:, -1].masked_fill(~token_masks.to(self.device), -torch.inf).argmax(dim=1)
            for plan, token_id in zip(partial_plans, next_ids.tolist(), strict=True):
                plan.append_token(token_id)
            generated_ids = torch.cat([generated_ids, next_ids[:, None]], dim=1)
        return [grammar.decode_plan(plan.token_ids) for plan in partial_plans]

    @torch.inference_mode()
    def expect(
        self, instructions: str, room: Collection[str] | None = None, hidden: Collection[str] = ()
    ) -> list[Step]:
        """Predict the plan for `instructions`.

        Args:
            room: The object types in the room. With None, the plan may name any type.
            hidden: Additional types that the plan may name, because they may be out of sight.
        """
        require(instructions.strip(), "the instructions are empty")
        room_types = None if room is None else frozenset(room)
        allowed_types = ALL_OBJECT_TYPES if room_types is None else room_types.union(hidden)
        require(
            allowed_types & (PORTABLE | LAMPS),
            "the room contains nothing that can be picked up or switched on",
        )
        batch = self.tokenizer.encode_batch([InstructionExample([instructions], room_types)])
        return self._generate_plans(batch.to(self.device), [allowed_types])[0]

    def compute_metrics(self, batch: TensorDict) -> dict[str, Tensor]:
        room_types = [frozenset(compress(OBJECT_TYPES, room_mask)) for room_mask in batch["room"].tolist()]
        label_plans = [grammar.decode_plan(token_ids) for token_ids in batch["plan"].tolist()]
        metrics = _count_exact_matches(self._generate_plans(batch, room_types), label_plans)
        baseline_plans = [grammar.decode_plan(token_ids) for token_ids in batch["baseline"].tolist()]
        if any(baseline_plans):
            for name, count in _count_exact_matches(baseline_plans, label_plans).items():
                metrics[f"nearest_neighbour_{name}"] = count
        return metrics

    def summarize_metrics(self, means: dict[str, float]) -> dict[str, Any]:
        """Add a Wilson confidence interval to each accuracy."""
        example_count = len(self.data.get_split("test" if self.trainer.testing else "validation"))
        metrics: dict[str, Any] = {}
        for name, mean in means.items():
            metrics[name] = mean
            metrics[f"{name}_interval"] = list(
                compute_wilson_interval(round(mean * example_count), example_count)
            )
        return metrics
