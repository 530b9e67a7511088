"""The base class of the encoders that are built on a VLM of transformers."""

from functools import cached_property
from typing import Any, Literal, get_args

from torch import Tensor, nn

from pr2l.encoders.base import Encoder
from pr2l.encoders.cache import FORMAT_VERSION, FeatureCache
from pr2l.encoders.loading.quantization import depends_on_batch
from pr2l.encoders.loading.source import ModelSource
from pr2l.encoders.vlm.backends import get_backend_class
from pr2l.encoders.vlm.backends.base import VLMBackend
from pr2l.encoders.vlm.backends.generic import GenericBackend
from pr2l.encoders.vlm.backends.prismatic import PrismaticSource
from pr2l.encoders.vlm.backends.split import SplitBackend
from pr2l.encoders.vlm.backends.vit import ViTBackend
from pr2l.encoders.vlm.optimized.conditions import is_unmodified
from pr2l.encoders.vlm.optimized.cuda_graphs import GraphRunner
from pr2l.encoders.vlm.optimized.int8 import Int8Linear, check_int8_support
from pr2l.encoders.vlm.optimized.linear import pack_linear_layers
from pr2l.encoders.vlm.optimized.token_merging import compute_merging_schedule
from pr2l.encoders.vlm.tower_cache import TowerCache
from pr2l.errors import InputError, require, require_between

Int8Layers = Literal["tower", "all"]

# The size of the tower cache in memory, relative to `cache_gb`.
_TOWER_CACHE_FRACTION = 0.25


class VLMEncoder(Encoder):
    """The base class of the VLM encoders, which resolves, validates and loads the model.

    Args:
        model: Name of the model on the Hugging Face Hub, or its directory.
        revision: Branch, tag or commit of the model on the Hub.
        vision_tokens: Number of tokens to which token merging reduces the patches inside the vision tower.
            It is faster, but approximate. With null, no tokens are merged.
        preprocessing: Keyword arguments for the model's processor, such as Qwen's `max_pixels`.
        tower_cache_dir: Directory of a disk cache of the vision tower's output, which runs can share even
            if their prompts or language model settings differ.
        cuda_graphs: On a GPU, replay small batches and decoding steps as CUDA graphs.
        compile: On a GPU, fuse kernels with `torch.compile`. It slows start-up, and needs a C compiler.
        use_adapter: Apply the PEFT adapter that `model` holds. If false, only its base model runs.
        base_model: For an adapter, replaces the base model that its `adapter_config.json` names.
        base_revisions: The commit of each Hub repository that `model` builds on, by repository name: an
            adapter's base model, or Prismatic's towers and tokenizer.
        int8_layers: On a CPU, the transformer layers whose matrix products use int8: `tower` for those of the
            vision tower, or `all` for those of the language model too. It is faster, but approximate.
    """

    backend: VLMBackend

    def __init__(
        self,
        model: str = "HuggingFaceTB/SmolVLM-256M-Instruct",
        revision: str | None = None,
        vision_tokens: int | None = None,
        preprocessing: dict[str, Any] | None = None,
        tower_cache_dir: str | None = None,
        cuda_graphs: bool = False,
        compile: bool = False,
        use_adapter: bool = True,
        base_model: str | None = None,
        base_revisions: dict[str, str] | None = None,
        int8_layers: Int8Layers | None = None,
        **kwargs: Any,
    ) -> None:
        super().__init__(**kwargs)
        source_class = PrismaticSource if PrismaticSource.is_prismatic_model(str(model)) else ModelSource
        # It differs from `source` only if `model` is an adapter that is not used.
        self._requested_source = source_class.find(model, revision, base_model, base_revisions)
        self.source = self._requested_source if use_adapter else self._requested_source.without_adapter()
        self.config = self.source.load_config()
        self._backend_class = get_backend_class(self.config)
        if depends_on_batch(self.config):
            self._batch_size = self._batch_size or 1
        self.preprocessing = preprocessing or {}
        self.vision_tokens = vision_tokens
        self._use_cuda_graphs = cuda_graphs
        self._use_compile = compile
        # Without prompts, a frame that is in the tower cache would also be in the feature cache.
        tower_cache_gb = self._cache.memory_gb * _TOWER_CACHE_FRACTION if self.reads_prompt else 0.0
        self._tower_outputs = FeatureCache(tower_cache_gb, tower_cache_dir, self._cache.disk_gb)
        if vision_tokens is not None:
            self._check_vision_tokens(vision_tokens)
        self.int8_layers = int8_layers
        if int8_layers is not None:
            self._check_int8_layers()

    def _check_vision_tokens(self, vision_tokens: int) -> None:
        require(
            issubclass(self._backend_class, ViTBackend),
            f"token merging does not support the model type {self.config.model_type!r}: "
            "set vision_tokens to null",
        )
        patch_count = ViTBackend.count_patches(self.config)
        require_between(1, patch_count, vision_tokens=vision_tokens)
        required_depth = len(compute_merging_schedule(patch_count, vision_tokens))
        depth = self.config.vision_config.num_hidden_layers
        require(
            required_depth <= depth,
            f"vision_tokens={vision_tokens} needs {required_depth} vision layers, but the tower has {depth}",
        )

    @property
    def _quantizes_language_model(self) -> bool:
        return self.int8_layers == "all" and self.reads_prompt

    def _check_int8_layers(self) -> None:
        require(
            self.int8_layers in get_args(Int8Layers),
            f"int8_layers must be null, 'tower' or 'all'; got {self.int8_layers!r}",
        )
        require(
            issubclass(self._backend_class, ViTBackend),
            f"int8_layers does not support the model type {self.config.model_type!r}: set it to null",
        )
        text_model_type = self.config.get_text_config().model_type
        require(
            not self._quantizes_language_model or text_model_type == "llama",
            f"int8_layers='all' needs a Llama language model, not {text_model_type!r}: set it to 'tower'",
        )

    def settings(self) -> dict[str, Any]:
        settings = self.source.identity | {
            "preprocessing": self.preprocessing,
            "vision_tokens": self.vision_tokens,
        }
        # The key appears only when it changes the features, so that other fingerprints stay valid.
        if self.int8_layers:
            settings["int8_layers"] = self.int8_layers
        return settings

    def get_pinned_arguments(self) -> dict[str, Any]:
        return self._requested_source.get_pinned_arguments() | self._requested_source.get_base_arguments()

    @cached_property
    def processor(self) -> Any:
        return self.source.load_processor(self.preprocessing)

    def _configure_backend(self, backend: VLMBackend) -> None:
        """Apply a subclass's settings to `backend`, before its fast paths modify the model."""

    def load(self) -> None:
        # A run selects the device after the constructor.
        if self.int8_layers:
            check_int8_support(self.device, self.dtype)
        processor = self.processor
        model = self.source.load_model(self.dtype)
        device = self.device
        # An unknown module may synchronize with the host, which a CUDA graph cannot capture.
        graph_runner = GraphRunner(device, enabled=self._use_cuda_graphs and is_unmodified(model))
        backend = self._backend_class(
            model, processor, self.preprocessing, device, self._create_tower_cache(), graph_runner
        )
        if not self.reads_prompt:
            backend.drop_language_model()
        self._configure_backend(backend)
        model.requires_grad_(False).eval().to(device)
        int8_modules = self._find_int8_tower_layers(backend)
        backend.optimize_model(self.vision_tokens, use_compile=self._use_compile and device.type == "cuda")
        for module in int8_modules + self._find_int8_language_layers(backend):
            pack_linear_layers(module, Int8Linear)
        # An unknown architecture may read its weights directly, which packing would break.
        if not isinstance(backend, GenericBackend):
            unpacked_layers = backend.unpacked_layers if isinstance(backend, ViTBackend) else ()
            pack_linear_layers(model, excluded_modules=unpacked_layers)
        self.backend = backend

    def _find_int8_tower_layers(self, backend: VLMBackend) -> list[nn.Module]:
        """Return the tower's layers if they use int8. The fast paths must not have modified them yet."""
        if not self.int8_layers:
            return []
        assert isinstance(backend, ViTBackend)
        require(
            is_unmodified(backend.tower.encoder),
            "int8_layers does not support a vision tower with adapters or quantized weights: set it to null",
        )
        return list(backend.tower.encoder.layers)

    def _find_int8_language_layers(self, backend: VLMBackend) -> list[nn.Module]:
        """Return the language model's layers if they use int8. The fast paths must be installed."""
        if not self._quantizes_language_model:
            return []
        if not isinstance(backend, SplitBackend) or not backend.llama:
            raise InputError(
                "int8_layers='all' needs fast decoding, which this model or its generation settings "
                "do not support: set it to 'tower'"
            )
        return list(backend.llama.layers)

    def _create_tower_cache(self) -> TowerCache:
        settings = VLMEncoder.settings(self)
        # Both values of the setting give the tower the same output.
        if self.int8_layers:
            settings["int8_layers"] = "tower"
        namespace = [
            FORMAT_VERSION,
            "tower",
            self.device.type,
            str(self.dtype),
            settings,
            # A subclass may modify the tower in `load`.
            self.source_digests,
        ]
        return TowerCache(self._tower_outputs, namespace, self.device)

    def _register_frame_digests(self, frames: Tensor, digests: list[str]) -> None:
        self.backend.tower_cache.register_digests(frames, digests)

    def release_memory(self) -> None:
        if self._is_loaded:
            self.backend.release_memory()
