"""Rejects a misspelled setting before the full parser, which needs torch, has been imported.

It rejects only names that the full parser would also reject, and leaves every uncertain case to that parser.
"""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

from pr2l.config.source_classes import SourceClass, SourceParameter, find_class
from pr2l.errors import require

# jsonargparse accepts these keys beside the parameters of a class.
_RESERVED_KEYS = ("class_path", "init_args", "dict_kwargs", "prior_init_args", "help")


@dataclass
class SettingTree:
    """The class of a setting, and the nested settings that were assigned after that class was selected."""

    class_path: str | None = None
    children: dict[str, "SettingTree"] = field(default_factory=dict)

    def assign_value(self, dotted_name: str, value: Any) -> None:
        """Record that a config or a flag assigns `value` to the nested setting `dotted_name`."""
        key, _, nested_name = dotted_name.partition(".")
        if key == "class_path":
            self._replace_value(value)
        elif key == "init_args":
            self.assign_value(nested_name, value)
        elif key:
            self.children.setdefault(key, SettingTree()).assign_value(nested_name, value)
        elif isinstance(value, Mapping):
            for name in sorted(value, key=lambda name: name != "class_path"):
                self.assign_value(str(name), value[name])
        else:
            self._replace_value(value)

    def _replace_value(self, value: Any) -> None:
        self.class_path = value if isinstance(value, str) else None
        self.children.clear()

    def reject_unknown_names(self, section_name: str, parameter: SourceParameter | None = None) -> None:
        """Raise `InputError` for a nested setting that its class does not accept.

        Args:
            section_name: The dotted name of this setting, for the error message.
            parameter: The parameter that receives this setting, unless it is a top-level section.
        """
        source_class = self._find_class(parameter) if self.children else None
        parameters = source_class.read_parameters() if source_class else None
        if parameters is None:
            return
        other_keys = [key for key in self.children if key not in parameters]
        for key in other_keys:
            # A flag may be abbreviated, and may have a suffix such as `+`.
            is_abbreviation = any(name.startswith(key) for name in [*parameters, *_RESERVED_KEYS])
            is_special = not key.isidentifier() or key.startswith("_")
            require(is_abbreviation or is_special, f"{section_name}: Option {key!r} is not accepted")
        # One of `other_keys` may have changed the class of a nested setting.
        if not other_keys:
            for key, child in self.children.items():
                child.reject_unknown_names(f"{section_name}.{key}", parameters[key])

    def _find_class(self, parameter: SourceParameter | None) -> SourceClass | None:
        if self.class_path is None:
            return parameter.find_dataclass() if parameter else None
        # In an untyped mapping, such as `env.kwargs`, a `class_path` is only data.
        return find_class(self.class_path) if not parameter or parameter.find_classes() else None
