"""Resolves the name of a pretrained model to exact files, and loads its config, processor and weights."""

import json
import tempfile
import warnings
from collections.abc import Collection, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
import transformers

from pr2l.encoders.loading.hub import download_hub_file
from pr2l.encoders.loading.model_files import (
    FALLBACK_FILE_PATTERNS,
    REQUIRED_FILE_PATTERNS,
    check_model_files,
    compute_directory_digest,
    summarize_error,
)
from pr2l.encoders.loading.quantization import cast_unquantized_parameters, check_quantization
from pr2l.errors import InputError, require
from pr2l.runtime.extras import import_extra
from pr2l.runtime.files import expand_user_path

_CONFIG_FILE = "config.json"
_ADAPTER_CONFIG_FILE = "adapter_config.json"
_BASE_WEIGHT_PATTERNS = ("model*.safetensors", "pytorch_model*.bin")


def _create_delayed_progress_bar(create_bar: Any, args: Any, kwargs: dict[str, Any]) -> Any:
    """Create a tqdm bar that appears only if loading takes more than 2 seconds."""
    return create_bar(*args, **kwargs | {"delay": 2, "leave": False})


@contextmanager
def silence_transformers() -> Iterator[None]:
    """Hide transformers' warnings, such as its list of a checkpoint's unused heads."""
    verbosity = transformers.logging.get_verbosity()
    transformers.logging.set_verbosity_error()
    previous_hook = transformers.logging.set_tqdm_hook(_create_delayed_progress_bar)
    try:
        yield
    finally:
        transformers.logging.set_verbosity(verbosity)
        transformers.logging.set_tqdm_hook(previous_hook)


def _find_snapshot(model: str, revision: str | None) -> Path:
    """Return the cache directory of a Hub repository that holds a model or an adapter."""
    try:
        return download_hub_file(model, _CONFIG_FILE, revision).parent
    except InputError as error:
        try:
            return download_hub_file(model, _ADAPTER_CONFIG_FILE, revision).parent
        except InputError:
            raise error from error.__cause__


def check_missing_weights(model: str, missing_names: Collection[str]) -> None:
    """Raise an `InputError` if weights are missing, which transformers would initialize randomly."""
    require(
        not missing_names,
        f"{model!r} lacks {len(missing_names)} weights, such as {sorted(missing_names)[:3]}",
    )


@dataclass(frozen=True)
class ModelSource:
    """The files of a pretrained model: a commit of a Hub repository, or a local directory."""

    name: str  # the repository's name, or the directory's absolute path
    revision: str  # the commit, or a digest of the directory's files
    is_directory: bool

    @classmethod
    def find(
        cls,
        model: str,
        revision: str | None,
        base_model: str | None = None,
        base_revisions: Mapping[str, str] | None = None,
    ) -> "ModelSource":
        """Resolve `model` to exact files.

        Args:
            model: Name of a repository on the Hugging Face Hub, or a directory.
            revision: Branch, tag or commit of the repository.
            base_model: For an adapter, replaces the base model that its config names.
            base_revisions: The commit of each Hub repository that `model` builds on.
        """
        source = ModelSource._resolve(model, revision)
        if source.has_file(_ADAPTER_CONFIG_FILE):
            return AdapterSource.from_source(source, base_model, base_revisions or {})
        require(not base_model, f"base_model is set, but {model!r} has no {_ADAPTER_CONFIG_FILE}")
        return source

    @staticmethod
    def _resolve(model: str, revision: str | None) -> "ModelSource":
        directory = expand_user_path(model)
        if not directory.is_dir():
            snapshot = _find_snapshot(str(model), revision)
            check_model_files(model, snapshot, REQUIRED_FILE_PATTERNS)
            return ModelSource(model, snapshot.name, is_directory=False)
        require(
            (directory / _CONFIG_FILE).is_file() or (directory / _ADAPTER_CONFIG_FILE).is_file(),
            f"the model directory {model} has no {_CONFIG_FILE}",
        )
        check_model_files(model, directory, REQUIRED_FILE_PATTERNS)
        return ModelSource(str(directory.resolve()), compute_directory_digest(directory), is_directory=True)

    def get_directory(self) -> Path:
        """Return the local directory, or the Hub cache's directory with the files downloaded so far."""
        return Path(self.name) if self.is_directory else _find_snapshot(self.name, self.revision)

    def has_file(self, name: str) -> bool:
        if self.is_directory:
            return Path(self.name, name).is_file()
        try:
            return download_hub_file(self.name, name, self.revision).is_file()
        except InputError:
            return False

    @property
    def identity(self) -> dict[str, str]:
        """The model's entries in a fingerprint. A directory is identified by its content, so it may move."""
        # "(folder)" is stored in fingerprints, so it must not change.
        return {"model": "(folder)" if self.is_directory else self.name, "revision": self.revision}

    def get_pinned_arguments(self) -> dict[str, str]:
        """Return the `model` or `revision` that resolves to the same files later."""
        return {"model": self.name} if self.is_directory else {"revision": self.revision}

    @property
    def _revision_kwargs(self) -> dict[str, str]:
        return {} if self.is_directory else {"revision": self.revision}

    def get_base_arguments(self) -> dict[str, Any]:
        """Return the `base_model` and `base_revisions` that resolve to the same files later."""
        return {}

    def without_adapter(self) -> "ModelSource":
        """Return the base model if this is an adapter, and otherwise this model."""
        return self

    def load(self, auto_class: Any, **kwargs: Any) -> Any:
        """Return the result of `auto_class.from_pretrained` on this model, with `kwargs`."""
        returns_loading_info = kwargs.get("output_loading_info", False)
        if returns_loading_info:
            # transformers' own error only refers to a warning, which is hidden.
            kwargs["ignore_mismatched_sizes"] = True
        with self.explain_errors(), self._hide_adapter() as name:
            loaded = auto_class.from_pretrained(
                name, trust_remote_code=False, **self._revision_kwargs, **kwargs
            )
        model = loaded[0] if returns_loading_info else loaded
        if getattr(model, "is_quantized", False):
            cast_unquantized_parameters(model, kwargs["dtype"])
        if returns_loading_info:
            mismatched = sorted(weight_name for weight_name, *_ in loaded[1]["mismatched_keys"])
            require(
                not mismatched,
                f"{self.name!r} has {len(mismatched)} weights whose shapes differ from its {_CONFIG_FILE}, "
                f"such as {mismatched[:3]}",
            )
        return loaded

    @contextmanager
    def explain_errors(self) -> Iterator[None]:
        """Turn a library's failure to load this model into an `InputError` that names the cause."""
        try:
            with silence_transformers():
                yield
        except (InputError, MemoryError, torch.OutOfMemoryError):
            raise
        # Each file format and quantization method has its own exception types.
        except Exception as error:
            patterns: tuple[str, ...] = REQUIRED_FILE_PATTERNS
            if not isinstance(error, ImportError):
                patterns += FALLBACK_FILE_PATTERNS
            check_model_files(self.name, self.get_directory(), patterns)
            raise InputError(f"cannot load the model {self.name!r}: {summarize_error(error)}") from error

    @contextmanager
    def _hide_adapter(self) -> Iterator[str]:
        """Yield a name under which transformers sees only the base model's files.

        It would skip an adapter if peft is missing, and otherwise not report missing base weights.
        """
        if not (self.is_directory and self.has_file(_ADAPTER_CONFIG_FILE) and self.has_file(_CONFIG_FILE)):
            yield self.name
            return
        with tempfile.TemporaryDirectory() as directory:
            for path in Path(self.name).iterdir():
                if path.name != _ADAPTER_CONFIG_FILE:
                    Path(directory, path.name).symlink_to(path)
            yield directory

    def load_generation_config(self) -> Any:
        """Return the generation config that `from_pretrained` gives the model."""
        if self.has_file("generation_config.json"):
            return self.load(transformers.GenerationConfig)
        return self.load(
            transformers.GenerationConfig, config_file_name=_CONFIG_FILE, _from_model_config=True
        )

    def load_config(self) -> Any:
        """Load the config, and check that it describes a VLM whose quantization method is supported."""
        config = self.load(transformers.AutoConfig)
        require(
            type(config) in transformers.MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING,
            f"{self.name!r} is a {config.model_type!r} model, not an image-text-to-text model",
        )
        with self.explain_errors():
            check_quantization(self.name, config)
        return config

    def load_processor(self, preprocessing: dict[str, Any]) -> Any:
        """Load the VLM's processor, and check that it accepts the arguments in `preprocessing`."""
        processor = self.load(transformers.AutoProcessor)
        valid_keys = processor.image_processor.valid_kwargs.__annotations__.keys()
        unknown_keys = sorted(preprocessing.keys() - valid_keys)
        require(
            not unknown_keys,
            f"preprocessing has {unknown_keys}, which {type(processor).__name__} does not accept",
        )
        return processor

    def load_model(self, dtype: torch.dtype) -> Any:
        """Load the VLM's weights in `dtype`."""
        model, loading_info = self.load(
            transformers.AutoModelForImageTextToText, dtype=dtype, output_loading_info=True
        )
        check_missing_weights(self.name, loading_info["missing_keys"])
        return model


@dataclass(frozen=True)
class AdapterSource(ModelSource):
    """A PEFT adapter, such as LoRA, and the model that it modifies."""

    base: ModelSource

    @classmethod
    def from_source(
        cls, source: ModelSource, base_model: str | None, base_revisions: Mapping[str, str]
    ) -> "AdapterSource":
        """Resolve the base model of the adapter in `source`."""
        directory = source.get_directory()
        check_model_files(source.name, directory, [_ADAPTER_CONFIG_FILE])
        settings = json.loads((directory / _ADAPTER_CONFIG_FILE).read_bytes())
        has_base_weights = source.is_directory and any(
            path for pattern in _BASE_WEIGHT_PATTERNS for path in directory.glob(pattern)
        )
        if has_base_weights and not base_model:
            return cls(source.name, source.revision, source.is_directory, source)
        name = base_model or settings.get("base_model_name_or_path")
        require(name, f"the adapter {source.name!r} names no base model: set base_model")
        try:
            base = ModelSource._resolve(name, base_revisions.get(name) or settings.get("revision"))
        except InputError as error:
            raise InputError(
                f"the adapter {source.name!r} needs the base model {name!r} "
                f"(set base_model to use another copy): {error}"
            ) from error
        require(base.has_file(_CONFIG_FILE), f"the base model {name!r} has no {_CONFIG_FILE}")
        return cls(source.name, source.revision, source.is_directory, base)

    @property
    def identity(self) -> dict[str, str]:
        adapter = super().identity
        return self.base.identity | {"adapter": adapter["model"], "adapter_revision": adapter["revision"]}

    def get_base_arguments(self) -> dict[str, Any]:
        if not self.base.is_directory:
            return {"base_revisions": {self.base.name: self.base.revision}}
        return {} if self.base.name == self.name else {"base_model": self.base.name}

    def without_adapter(self) -> ModelSource:
        return self.base

    def load_generation_config(self) -> Any:
        return self.base.load_generation_config()

    def load_config(self) -> Any:
        import_extra("peft", f"the adapter {self.name!r}")
        return super().load_config()

    def load(self, auto_class: Any, **kwargs: Any) -> Any:
        """Load from the base model and apply the adapter. Its own processor or tokenizer takes priority."""
        if auto_class is transformers.AutoTokenizer and self.has_file("tokenizer_config.json"):
            return super().load(auto_class, **kwargs)
        is_processor = auto_class in (transformers.AutoProcessor, transformers.AutoImageProcessor)
        if is_processor and any(map(self.has_file, ["processor_config.json", "preprocessor_config.json"])):
            return super().load(auto_class, **kwargs)
        loaded = self.base.load(auto_class, **kwargs)
        if auto_class is transformers.AutoProcessor and self.has_file("tokenizer_config.json"):
            loaded.tokenizer = self.load(transformers.AutoTokenizer)
        model = loaded[0] if kwargs.get("output_loading_info") else loaded
        if isinstance(model, transformers.PreTrainedModel):
            self._apply_adapter(model)
        return loaded

    def _apply_adapter(self, model: Any) -> None:
        """Modify `model` in place. transformers' own `load_adapter` loses DoRA's magnitude vectors."""
        peft = import_extra("peft", f"the adapter {self.name!r}")
        with self.explain_errors(), warnings.catch_warnings(action="ignore", category=UserWarning):
            config = peft.PeftConfig.from_pretrained(self.name, **self._revision_kwargs)
            # These act in the forward pass of peft's wrapper, which the encoders do not call.
            require(
                not config.is_prompt_learning and not getattr(config, "alora_invocation_tokens", None),
                f"the adapter {self.name!r} uses prompt learning or activated LoRA, which are not supported",
            )
            config.inference_mode = True
            load_result = peft.PeftModel(model, config).load_adapter(
                self.name, "default", torch_device="cpu", **self._revision_kwargs
            )
        check_missing_weights(self.name, load_result.missing_keys)
        unexpected_names = sorted(load_result.unexpected_keys)
        require(
            not unexpected_names,
            f"the adapter {self.name!r} has {len(unexpected_names)} weights that {self.base.name!r} "
            f"has no module for, such as {unexpected_names[:3]}",
        )
