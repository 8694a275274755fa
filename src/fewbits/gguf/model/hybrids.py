"""The settings of models in which some layers are recurrent."""

from typing import Any

from fewbits.errors import InputError
from fewbits.gguf.model.experts import has_experts
from fewbits.gguf.model.settings import Fixed, Metadata, Setting, Values, all_but_last

_LINEAR, _WIDTHS = "linear_attention", "feed_forward_length"


class LinearLayers(Setting):
    """The layers of Qwen's hybrids that have linear attention."""

    def write(self, config: Any) -> Values:
        linear = [kind == _LINEAR for kind in config.layer_types]
        interval = [*linear, False].index(False) + 1
        is_regular = linear == all_but_last(interval, len(linear))
        return {
            "full_attention_interval": interval,
            "attention.recurrent_layers": None if is_regular else linear,
        }

    def read(self, file: Metadata, fields: Values) -> Values:
        layers = fields["num_hidden_layers"]
        usual = all_but_last(file.get("full_attention_interval", int, 4), layers)
        linear = file.for_each_layer("attention.recurrent_layers", bool | int, layers, usual)
        return {"layer_types": [_LINEAR if x else "full_attention" for x in linear]}


class Mamba2(Setting):
    """The sizes of Mamba-2 layers. The arguments are the config's names for them."""

    def __init__(self, kernel: str, state: str, groups: str, heads: str, head: str) -> None:
        keys = "conv_kernel", "state_size", "group_count", "time_step_rank"
        self._fields = dict(zip(keys, (kernel, state, groups, heads), strict=True))
        self._head = head

    def write(self, config: Any) -> Values:
        Fixed("time_step_limit", (0.0, float("inf")), [0.0, float("inf")], None).write(config)
        values = {f"ssm.{key}": getattr(config, field) for key, field in self._fields.items()}
        width = values["ssm.time_step_rank"] * getattr(config, self._head)
        return values | {"ssm.inner_size": width}

    def read(self, file: Metadata, fields: Values) -> Values:
        sizes = {key: file.get(f"ssm.{key}", int) for key in (*self._fields, "inner_size")}
        width, heads, groups = (sizes[x] for x in ("inner_size", "time_step_rank", "group_count"))
        if width % heads or heads % groups:
            raise InputError(f"its ssm.inner_size is not {heads} heads in {groups} groups")
        return {field: sizes[key] for key, field in self._fields.items()} | {
            self._head: width // heads
        }


class NemotronLayers(Setting):
    """Nemotron-H's layers, each of which is only Mamba, attention, an MLP or experts.

    A file marks attention by its key and value heads, and the last two by their width.
    """

    def write(self, config: Any) -> Values:
        kinds = config.layer_types
        if {"mlp", "moe"} <= {*kinds}:
            raise InputError("llama.cpp cannot run nemotron_h with both mlp and moe layers")
        widths = {"mlp": config.intermediate_size, "moe": config.moe_intermediate_size}
        return {_WIDTHS: [widths.get(kind, 0) for kind in kinds]}

    def read(self, file: Metadata, fields: Values) -> Values:
        kinds, mlp = fields["layer_types"], "moe" if has_experts(file) else "mlp"
        widths = file.for_each_layer(_WIDTHS, int, len(kinds))
        if len({*widths} - {0}) > 1:
            raise InputError(f"its {_WIDTHS} differs between layers, which nemotron_h's cannot")
        kinds = [mlp if width else kind for kind, width in zip(kinds, widths, strict=True)]
        return {"layer_types": kinds, "layers_block_type": kinds, "intermediate_size": max(widths)}
