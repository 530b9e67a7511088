"""The type of untyped mappings, such as `env.kwargs`, whose values have no type that says how to read them.

Under `Any`, jsonargparse reads every string as YAML once more, and would turn a scene "007" into 7.
"""

from typing import TYPE_CHECKING, Any

from jsonargparse.typing import register_type

if TYPE_CHECKING:
    Value = Any
else:

    class Value:
        """Any scalar, list or mapping, which jsonargparse passes on unchanged."""


Arguments = dict[str, Value]


def _keep_value(value: Any) -> Any:
    return value


register_type(Value, serializer=_keep_value, deserializer=_keep_value, type_check=lambda *_: False)
