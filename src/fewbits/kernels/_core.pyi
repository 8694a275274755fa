# Generated from csrc/bindings by `make stubs`. Do not edit.
import enum
from collections.abc import Sequence
from typing import Annotated, overload

import numpy
from numpy.typing import NDArray

class Rounding(enum.Enum):
    nearest_even = 0

    nearest_away = 1

    toward_zero = 2

    up = 3

    down = 4

    stochastic = 5

    to_odd = 6

class NativeFloat(enum.Enum):
    none = 0

    e4m3 = 1

    e5m2 = 2

    float16 = 3

    bfloat16 = 4

    float32 = 5

class Element:
    def set_integer_table(self, integers: Sequence[int], step: float) -> None: ...

def integer_element(bits: int, is_signed: bool) -> Element: ...
def codebook_element(bits: int, values: Sequence[float]) -> Element: ...
def trellis_element(bits: int, table: Sequence[float]) -> Element: ...
def float_element(
    bits: int,
    exponent_bits: int,
    mantissa_bits: int,
    bias: int,
    padding: int,
    is_signed: bool,
    has_negative_zero: bool,
    max_code: int,
    infinity_code: int | None,
    nan_code: int | None,
    native: NativeFloat,
    values: Sequence[float],
) -> Element: ...
def move_bits(
    source: Annotated[
        NDArray[numpy.uint8],
        {"shape": (None, None, None), "order": "C", "device": "cpu", "writable": False},
    ],
    moves: Annotated[
        NDArray[numpy.int64],
        {"shape": (None, None), "order": "C", "device": "cpu", "writable": False},
    ],
    flip: Annotated[
        NDArray[numpy.uint8], {"shape": (None,), "order": "C", "device": "cpu", "writable": False}
    ],
    target: Annotated[NDArray[numpy.uint8], {"shape": (None, None), "order": "C", "device": "cpu"}],
    threads: int,
) -> None: ...

class Kernels:
    @property
    def name(self) -> str: ...
    @overload
    def encode_from_integers(
        self,
        x: Annotated[
            NDArray[numpy.int32],
            {"shape": (None, None), "order": "C", "device": "cpu", "writable": False},
        ],
        element: Element,
        mode: Rounding,
        saturate: bool,
        seed: int,
        packed: Annotated[
            NDArray[numpy.uint8], {"shape": (None, None), "order": "C", "device": "cpu"}
        ],
        threads: int,
    ) -> bool: ...
    @overload
    def encode_from_integers(
        self,
        x: Annotated[
            NDArray[numpy.int64],
            {"shape": (None, None), "order": "C", "device": "cpu", "writable": False},
        ],
        element: Element,
        mode: Rounding,
        saturate: bool,
        seed: int,
        packed: Annotated[
            NDArray[numpy.uint8], {"shape": (None, None), "order": "C", "device": "cpu"}
        ],
        threads: int,
    ) -> bool: ...
    def encode_float(
        self,
        x: Annotated[
            NDArray[numpy.float32],
            {"shape": (None, None), "order": "C", "device": "cpu", "writable": False},
        ],
        element: Element,
        scale: Annotated[
            NDArray[numpy.float32],
            {"shape": (None, None), "order": "C", "device": "cpu", "writable": False},
        ]
        | None,
        zero: Annotated[
            NDArray[numpy.float32],
            {"shape": (None, None), "order": "C", "device": "cpu", "writable": False},
        ]
        | None,
        group: int,
        mode: Rounding,
        saturate: bool,
        seed: int,
        packed: Annotated[
            NDArray[numpy.uint8], {"shape": (None, None), "order": "C", "device": "cpu"}
        ],
        threads: int,
    ) -> bool: ...
    def encode_double(
        self,
        x: Annotated[
            NDArray[numpy.float64],
            {"shape": (None, None), "order": "C", "device": "cpu", "writable": False},
        ],
        element: Element,
        scale: Annotated[
            NDArray[numpy.float32],
            {"shape": (None, None), "order": "C", "device": "cpu", "writable": False},
        ]
        | None,
        zero: Annotated[
            NDArray[numpy.float32],
            {"shape": (None, None), "order": "C", "device": "cpu", "writable": False},
        ]
        | None,
        group: int,
        mode: Rounding,
        saturate: bool,
        seed: int,
        packed: Annotated[
            NDArray[numpy.uint8], {"shape": (None, None), "order": "C", "device": "cpu"}
        ],
        threads: int,
    ) -> bool: ...
    def extents(
        self,
        x: Annotated[
            NDArray[numpy.float32],
            {"shape": (None, None), "order": "C", "device": "cpu", "writable": False},
        ],
        group: int,
        low: Annotated[
            NDArray[numpy.float32], {"shape": (None, None), "order": "C", "device": "cpu"}
        ],
        high: Annotated[
            NDArray[numpy.float32], {"shape": (None, None), "order": "C", "device": "cpu"}
        ],
        threads: int,
    ) -> None: ...
    def decode(
        self,
        packed: Annotated[
            NDArray[numpy.uint8],
            {"shape": (None, None), "order": "C", "device": "cpu", "writable": False},
        ],
        element: Element,
        scale: Annotated[
            NDArray[numpy.float32],
            {"shape": (None, None), "order": "C", "device": "cpu", "writable": False},
        ]
        | None,
        zero: Annotated[
            NDArray[numpy.float32],
            {"shape": (None, None), "order": "C", "device": "cpu", "writable": False},
        ]
        | None,
        group: int,
        out: Annotated[
            NDArray[numpy.float32], {"shape": (None, None), "order": "C", "device": "cpu"}
        ],
        threads: int,
    ) -> None: ...
    def residuals(
        self,
        x: Annotated[
            NDArray[numpy.float32],
            {"shape": (None, None), "order": "C", "device": "cpu", "writable": False},
        ],
        element: Element,
        scale: Annotated[
            NDArray[numpy.float32],
            {"shape": (None, None), "order": "C", "device": "cpu", "writable": False},
        ],
        zero: Annotated[
            NDArray[numpy.float32],
            {"shape": (None, None), "order": "C", "device": "cpu", "writable": False},
        ]
        | None,
        group: int,
        importance: Annotated[
            NDArray[numpy.float32],
            {"shape": (None,), "order": "C", "device": "cpu", "writable": False},
        ],
        sums: Annotated[
            NDArray[numpy.float32], {"shape": (None, None, None), "order": "C", "device": "cpu"}
        ],
        threads: int,
    ) -> None: ...
    def round_to_int32(
        self,
        x: Annotated[
            NDArray[numpy.float32],
            {"shape": (None,), "order": "C", "device": "cpu", "writable": False},
        ],
        out: Annotated[NDArray[numpy.int32], {"shape": (None,), "order": "C", "device": "cpu"}],
        threads: int,
    ) -> bool: ...
    def convert(
        self,
        source: Annotated[
            NDArray[numpy.uint8],
            {"shape": (None, None), "order": "C", "device": "cpu", "writable": False},
        ],
        cols: int,
        source_element: Element,
        element: Element,
        mode: Rounding,
        saturate: bool,
        seed: int,
        packed: Annotated[
            NDArray[numpy.uint8], {"shape": (None, None), "order": "C", "device": "cpu"}
        ],
        threads: int,
    ) -> bool: ...
    def search_trellis(
        self,
        targets: Annotated[
            NDArray[numpy.float32],
            {"shape": (None, None), "order": "C", "device": "cpu", "writable": False},
        ],
        values: Annotated[
            NDArray[numpy.float32],
            {"shape": (None, None), "order": "C", "device": "cpu", "writable": False},
        ],
        element: Element,
        costs: Annotated[
            NDArray[numpy.float32],
            {"shape": (None,), "order": "C", "device": "cpu", "writable": False},
        ],
        feedback: Annotated[
            NDArray[numpy.float32],
            {"shape": (None, None), "order": "C", "device": "cpu", "writable": False},
        ]
        | None,
        errors: Annotated[
            NDArray[numpy.float32], {"shape": (None, None), "order": "C", "device": "cpu"}
        ],
        codes: Annotated[
            NDArray[numpy.uint8], {"shape": (None, None), "order": "C", "device": "cpu"}
        ],
        threads: int,
    ) -> None: ...
    def search_grids(
        self,
        x: Annotated[
            NDArray[numpy.float32],
            {"shape": (None, None, None), "order": "C", "device": "cpu", "writable": False},
        ],
        element: Element,
        costs: Annotated[
            NDArray[numpy.float32],
            {"shape": (None, None), "order": "C", "device": "cpu", "writable": False},
        ],
        feedback: Annotated[
            NDArray[numpy.float32],
            {"shape": (None, None, None), "order": "C", "device": "cpu", "writable": False},
        ]
        | None,
        scales: Annotated[
            NDArray[numpy.float32],
            {"shape": (None, None, None), "order": "C", "device": "cpu", "writable": False},
        ],
        offsets: Annotated[
            NDArray[numpy.float32],
            {"shape": (None, None, None), "order": "C", "device": "cpu", "writable": False},
        ]
        | None,
        rounded: Annotated[
            NDArray[numpy.float32], {"shape": (None, None, None), "order": "C", "device": "cpu"}
        ],
        best: Annotated[
            NDArray[numpy.float32], {"shape": (None, None, None), "order": "C", "device": "cpu"}
        ],
        threads: int,
    ) -> None: ...
    def tiled_bytes(self, rows: int, cols: int, element: Element, part: Part) -> int: ...
    def tile(
        self,
        packed: Annotated[
            NDArray[numpy.uint8],
            {"shape": (None, None), "order": "C", "device": "cpu", "writable": False},
        ],
        cols: int,
        element: Element,
        part: Part,
        tiled: Annotated[NDArray[numpy.uint8], {"shape": (None,), "order": "C", "device": "cpu"}],
        threads: int,
    ) -> None: ...
    def untile(
        self,
        tiled: Annotated[
            NDArray[numpy.uint8],
            {"shape": (None,), "order": "C", "device": "cpu", "writable": False},
        ],
        rows: int,
        cols: int,
        element: Element,
        part: Part,
        chosen: Annotated[
            NDArray[numpy.int64],
            {"shape": (None,), "order": "C", "device": "cpu", "writable": False},
        ],
        packed: Annotated[
            NDArray[numpy.uint8], {"shape": (None, None), "order": "C", "device": "cpu"}
        ],
        threads: int,
    ) -> None: ...
    def write_cache(
        self,
        format: CacheFormat,
        x: Annotated[
            NDArray[numpy.float32],
            {"shape": (None, None), "order": "C", "device": "cpu", "writable": False},
        ],
        codes: Annotated[NDArray[numpy.uint8], {"order": "C", "device": "cpu"}],
        scales: Annotated[NDArray[numpy.uint8], {"order": "C", "device": "cpu"}],
        threads: int,
    ) -> None: ...
    def rounded_sums(
        self,
        product: Product,
        eps: float,
        least_step: float,
        min: float,
        max: float,
        mode: Rounding,
        saturate: bool,
        seed: int,
        flushes: bool,
        has_wide_operands: bool,
        threads: int,
    ) -> None: ...
    def tensor_core_sums(
        self,
        product: Product,
        block: int,
        alignment_bits: int,
        result_bits: int,
        least_binade: float,
        x_least_normal: float,
        w_least_normal: float,
        threads: int,
    ) -> None: ...
    def gradients_in_range(
        self,
        gradients: Annotated[
            NDArray[numpy.uint8],
            {"shape": (None,), "order": "C", "device": "cpu", "writable": False},
        ],
        is_bfloat16: bool,
        threads: int,
    ) -> bool: ...
    def adamw(
        self,
        parameters: Annotated[
            NDArray[numpy.uint8], {"shape": (None, None), "order": "C", "device": "cpu"}
        ],
        gradients: Annotated[
            NDArray[numpy.uint8],
            {"shape": (None, None), "order": "C", "device": "cpu", "writable": False},
        ],
        has_bfloat16_parameters: bool,
        moments: Moments,
        mean: Annotated[
            NDArray[numpy.uint8], {"shape": (None, None), "order": "C", "device": "cpu"}
        ],
        square: Annotated[
            NDArray[numpy.uint8], {"shape": (None, None), "order": "C", "device": "cpu"}
        ],
        mean_scale: Annotated[
            NDArray[numpy.uint8], {"shape": (None, None), "order": "C", "device": "cpu"}
        ]
        | None,
        square_scale: Annotated[
            NDArray[numpy.uint8], {"shape": (None, None), "order": "C", "device": "cpu"}
        ]
        | None,
        rates: Sequence[float],
        first_index: int,
        mean_key: int,
        parameter_key: int,
        phase: int,
        threads: int,
    ) -> None: ...

class Part(enum.Enum):
    codes = 0

    per_group = 1

    integer_scales = 2

class TiledWeight:
    def __init__(
        self,
        kernels: Kernels,
        rows: int,
        cols: int,
        codes: tuple[
            Annotated[
                NDArray[numpy.uint8],
                {"shape": (None,), "order": "C", "device": "cpu", "writable": False},
            ],
            Element,
        ],
        scale: tuple[
            Annotated[
                NDArray[numpy.uint8],
                {"shape": (None,), "order": "C", "device": "cpu", "writable": False},
            ],
            Element,
        ]
        | None,
        zero: tuple[
            Annotated[
                NDArray[numpy.uint8],
                {"shape": (None,), "order": "C", "device": "cpu", "writable": False},
            ],
            Element,
        ]
        | None,
        super_scale: tuple[
            Annotated[
                NDArray[numpy.uint8],
                {"shape": (None,), "order": "C", "device": "cpu", "writable": False},
            ],
            Element,
        ]
        | None,
        super_offset: tuple[
            Annotated[
                NDArray[numpy.uint8],
                {"shape": (None,), "order": "C", "device": "cpu", "writable": False},
            ],
            Element,
        ]
        | None,
        group: int,
        outer_scale: float,
        order: Annotated[
            NDArray[numpy.int32],
            {"shape": (None,), "order": "C", "device": "cpu", "writable": False},
        ]
        | None,
        column_scale: Annotated[
            NDArray[numpy.float32],
            {"shape": (None,), "order": "C", "device": "cpu", "writable": False},
        ]
        | None,
        residual: TiledWeight | None,
        residual_rows: Annotated[
            NDArray[numpy.int32],
            {"shape": (None,), "order": "C", "device": "cpu", "writable": False},
        ]
        | None,
    ) -> None: ...
    def linear_float(
        self,
        x: Annotated[NDArray[numpy.float32], {"order": "C", "device": "cpu", "writable": False}],
        bias: Annotated[
            NDArray[numpy.float32],
            {"shape": (None,), "order": "C", "device": "cpu", "writable": False},
        ]
        | None,
        out: Annotated[NDArray[numpy.float32], {"order": "C", "device": "cpu"}],
        round_to: Element | None,
        threads: int,
    ) -> None: ...
    def linear_backward(
        self,
        x: Annotated[
            NDArray[numpy.float32],
            {"shape": (None, None), "order": "C", "device": "cpu", "writable": False},
        ],
        out: Annotated[
            NDArray[numpy.float32], {"shape": (None, None), "order": "C", "device": "cpu"}
        ],
        round_to: Element | None,
        x_is_rounded: bool,
        threads: int,
    ) -> None: ...
    def look_up(
        self,
        rows: Annotated[NDArray[numpy.int64], {"order": "C", "device": "cpu", "writable": False}],
        out: Annotated[NDArray[numpy.float32], {"order": "C", "device": "cpu"}],
        threads: int,
    ) -> None: ...
    def linear_int8(
        self,
        x: Annotated[NDArray[numpy.float32], {"order": "C", "device": "cpu", "writable": False}],
        bias: Annotated[
            NDArray[numpy.float32],
            {"shape": (None,), "order": "C", "device": "cpu", "writable": False},
        ]
        | None,
        out: Annotated[NDArray[numpy.float32], {"order": "C", "device": "cpu"}],
        group: int,
        float16_scales: bool,
        may_fold: bool,
        threads: int,
    ) -> None: ...

CHUNK: int = 32

class CacheFormat:
    def __init__(
        self,
        element: Element,
        scale: Element | None,
        dims: int,
        group: int,
        rotation: int,
        divisors: Sequence[float],
    ) -> None: ...

class Page:
    def __init__(
        self,
        format: CacheFormat,
        codes: Annotated[NDArray[numpy.uint8], {"order": "C", "device": "cpu"}],
        scales: Annotated[NDArray[numpy.uint8], {"order": "C", "device": "cpu"}],
    ) -> None: ...

def rotary_table(
    positions: Annotated[NDArray[numpy.int64], {"order": "C", "device": "cpu", "writable": False}],
    frequencies: Annotated[
        NDArray[numpy.float32], {"shape": (None,), "order": "C", "device": "cpu", "writable": False}
    ],
    scale: float,
    cos: Annotated[NDArray[numpy.float32], {"order": "C", "device": "cpu"}],
    sin: Annotated[NDArray[numpy.float32], {"order": "C", "device": "cpu"}],
) -> None: ...

class Program:
    def __init__(self, kernels: Kernels) -> None: ...
    def __len__(self) -> int: ...
    def add_buffer(self, width: int) -> int: ...
    def run(
        self,
        first: int,
        end: int,
        arrays: Sequence[Annotated[NDArray[numpy.float32], {"order": "C", "device": "cpu"}]],
        spans: Sequence[tuple[int, bool, int, int]],
        tables: Sequence[tuple[int | None, Sequence[Page]]],
        places: Sequence[tuple[int, int]],
        contexts: Sequence[
            tuple[
                Sequence[int],
                Annotated[
                    NDArray[numpy.bool_],
                    {"shape": (None, None, None), "device": "cpu", "writable": False},
                ]
                | None,
                bool,
                Annotated[
                    NDArray[numpy.float32],
                    {"shape": (None, None, None, None), "device": "cpu", "writable": False},
                ]
                | None,
                tuple[
                    Annotated[
                        NDArray[numpy.float32], {"order": "C", "device": "cpu", "writable": False}
                    ],
                    Annotated[
                        NDArray[numpy.float32], {"order": "C", "device": "cpu", "writable": False}
                    ],
                    int,
                ]
                | None,
                Annotated[
                    NDArray[numpy.int64],
                    {"shape": (None,), "order": "C", "device": "cpu", "writable": False},
                ]
                | None,
            ]
        ],
        recurrences: Sequence[
            tuple[
                Sequence[Annotated[NDArray[numpy.float32], {"order": "C", "device": "cpu"}]],
                Sequence[Annotated[NDArray[numpy.float32], {"order": "C", "device": "cpu"}]],
                int,
                int,
            ]
        ],
        is_batch_invariant: bool,
        threads: int,
    ) -> None: ...
    def project(
        self,
        input: int,
        output: int,
        norm: tuple[
            bool,
            Annotated[NDArray[numpy.float32], {"order": "C", "device": "cpu", "writable": False}]
            | None,
            Annotated[NDArray[numpy.float32], {"order": "C", "device": "cpu", "writable": False}]
            | None,
            float,
            float,
        ]
        | None,
        targets: Sequence[
            tuple[
                TiledWeight,
                Annotated[
                    NDArray[numpy.float32], {"order": "C", "device": "cpu", "writable": False}
                ]
                | None,
                int,
                Epilogue,
                Activation,
                float,
            ]
        ],
        int8: tuple[int, bool, bool] | None,
    ) -> None: ...
    def dense(
        self,
        input: int,
        out: tuple[int, int, int] | None,
        weight: Annotated[
            NDArray[numpy.float32], {"order": "C", "device": "cpu", "writable": False}
        ],
        bias: Annotated[NDArray[numpy.float32], {"order": "C", "device": "cpu", "writable": False}]
        | None,
        scale: float,
        adds: bool,
    ) -> None: ...
    def elementwise(
        self,
        x: tuple[int, int, int] | None,
        factor: tuple[int, int, int] | None,
        out: tuple[int, int, int] | None,
        count: int,
        size: int,
        is_x_scalar: bool,
        norm: tuple[
            bool,
            Annotated[NDArray[numpy.float32], {"order": "C", "device": "cpu", "writable": False}]
            | None,
            Annotated[NDArray[numpy.float32], {"order": "C", "device": "cpu", "writable": False}]
            | None,
            float,
            float,
        ]
        | None,
        activation: Activation,
        scale: float,
        learned_scale: Annotated[
            NDArray[numpy.float32], {"order": "C", "device": "cpu", "writable": False}
        ]
        | None,
        adds: bool,
    ) -> None: ...
    def attend(
        self,
        queries: tuple[int, int, int] | None,
        keys: tuple[int, int, int] | None,
        values: tuple[int, int, int] | None,
        output: int,
        layer: int,
        context: int,
        heads: int,
        kv_heads: int,
        dims: int,
        scale: float,
        query_norm: tuple[
            bool,
            Annotated[NDArray[numpy.float32], {"order": "C", "device": "cpu", "writable": False}]
            | None,
            Annotated[NDArray[numpy.float32], {"order": "C", "device": "cpu", "writable": False}]
            | None,
            float,
            float,
        ]
        | None,
        key_norm: tuple[
            bool,
            Annotated[NDArray[numpy.float32], {"order": "C", "device": "cpu", "writable": False}]
            | None,
            Annotated[NDArray[numpy.float32], {"order": "C", "device": "cpu", "writable": False}]
            | None,
            float,
            float,
        ]
        | None,
        value_norm: tuple[
            bool,
            Annotated[NDArray[numpy.float32], {"order": "C", "device": "cpu", "writable": False}]
            | None,
            Annotated[NDArray[numpy.float32], {"order": "C", "device": "cpu", "writable": False}]
            | None,
            float,
            float,
        ]
        | None,
        is_rotary: bool,
        is_causal: bool,
        window: int,
        soft_cap: float,
        sinks: Annotated[NDArray[numpy.float32], {"order": "C", "device": "cpu", "writable": False}]
        | None,
        pairing: Pairing,
        first_key: int,
    ) -> None: ...
    def project_heads(
        self,
        x: tuple[int, int, int] | None,
        out: tuple[int, int, int] | None,
        heads: int,
        matrices: tuple[
            TiledWeight,
            Annotated[NDArray[numpy.float32], {"order": "C", "device": "cpu", "writable": False}]
            | None,
            tuple[int, bool, bool] | None,
        ],
    ) -> None: ...
    def convolve(
        self,
        x: tuple[int, int, int] | None,
        out: tuple[int, int, int] | None,
        layer: int,
        weight: Annotated[
            NDArray[numpy.float32], {"order": "C", "device": "cpu", "writable": False}
        ],
        bias: Annotated[NDArray[numpy.float32], {"order": "C", "device": "cpu", "writable": False}]
        | None,
        activation: Activation,
    ) -> None: ...
    def scan(
        self,
        queries: tuple[int, int, int] | None,
        keys: tuple[int, int, int] | None,
        values: tuple[int, int, int] | None,
        time_steps: tuple[int, int, int] | None,
        strengths: tuple[int, int, int] | None,
        output: int,
        layer: int,
        heads: int,
        key_heads: int,
        key_dims: int,
        value_dims: int,
        log_rates: Annotated[
            NDArray[numpy.float32], {"order": "C", "device": "cpu", "writable": False}
        ],
        time_bias: Annotated[
            NDArray[numpy.float32], {"order": "C", "device": "cpu", "writable": False}
        ],
        skips: Annotated[NDArray[numpy.float32], {"order": "C", "device": "cpu", "writable": False}]
        | None,
        least_step: float,
        most_step: float,
    ) -> None: ...
    def experts(
        self,
        input: int,
        logits: int,
        output: int,
        routing: tuple[
            int,
            Scores,
            bool,
            Annotated[NDArray[numpy.float32], {"order": "C", "device": "cpu", "writable": False}]
            | None,
            int,
            int,
            float,
            Annotated[NDArray[numpy.float32], {"order": "C", "device": "cpu", "writable": False}]
            | None,
        ],
        gate_up: tuple[
            TiledWeight,
            Annotated[NDArray[numpy.float32], {"order": "C", "device": "cpu", "writable": False}]
            | None,
            tuple[int, bool, bool] | None,
        ],
        down: tuple[
            TiledWeight,
            Annotated[NDArray[numpy.float32], {"order": "C", "device": "cpu", "writable": False}]
            | None,
            tuple[int, bool, bool] | None,
        ],
        activation: Activation,
        limit: float,
        alpha: float,
        adds: bool,
        is_gated: bool,
    ) -> None: ...

class Epilogue(enum.Enum):
    store = 0

    add = 1

    gate = 2

class Activation(enum.Enum):
    none = 0

    silu = 1

    gelu = 2

    gelu_tanh = 3

    quick_gelu = 4

    relu = 5

    relu_squared = 6

    sigmoid = 7

    tanh = 8

class Pairing(enum.Enum):
    halves = 0

    neighbours = 1

    neighbours_to_halves = 2

class Scores(enum.Enum):
    softmax = 0

    sigmoid = 1

    given = 2

class Product:
    def __init__(
        self,
        x: Annotated[
            NDArray[numpy.float64],
            {"shape": (None, None, None), "order": "C", "device": "cpu", "writable": False},
        ],
        w: Annotated[
            NDArray[numpy.float64],
            {"shape": (None, None, None), "order": "C", "device": "cpu", "writable": False},
        ],
        bias: Annotated[
            NDArray[numpy.float64],
            {"shape": (None,), "order": "C", "device": "cpu", "writable": False},
        ]
        | None,
        out: Annotated[
            NDArray[numpy.float64], {"shape": (None, None, None), "order": "C", "device": "cpu"}
        ],
        x_scale: Annotated[
            NDArray[numpy.float32],
            {"shape": (None, None, None), "order": "C", "device": "cpu", "writable": False},
        ]
        | None,
        w_scale: Annotated[
            NDArray[numpy.float32],
            {"shape": (None, None, None), "order": "C", "device": "cpu", "writable": False},
        ]
        | None,
        span: int,
    ) -> None: ...

class Moments(enum.Enum):
    float32 = 0

    bfloat16 = 1

    float8_e4m3fn = 2

    int8 = 3

def prefer_huge_pages(
    memory: Annotated[NDArray[numpy.generic], {"order": "C", "device": "cpu"}], replace: bool
) -> None: ...
def requested_isa() -> str: ...
def release_freed_memory() -> None: ...
def supported_kernels() -> list[Kernels]: ...
