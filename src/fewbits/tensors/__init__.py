"""The tensor class, and what torch does with it."""

# These are exported for the layers above, which may not import kernels.
from fewbits.kernels.backends import round_to as round_to
from fewbits.kernels.base.interface import Rounding as Rounding
from fewbits.kernels.base.linear_algebra import cholesky_in_place as cholesky_in_place
from fewbits.kernels.base.linear_algebra import contiguous as contiguous
from fewbits.kernels.base.linear_algebra import matmul as matmul
from fewbits.kernels.base.linear_algebra import solve_right as solve_right
from fewbits.kernels.base.tracing import is_traced as is_traced
from fewbits.kernels.base.tracing import opaque_node as opaque_node
from fewbits.kernels.base.tracing import traceable as traceable
from fewbits.kernels.base.trellis import column_sequence as column_sequence
from fewbits.kernels.native import chosen_isa as chosen_isa
from fewbits.kernels.ops.grids import MAX_GRID_COLUMNS as MAX_GRID_COLUMNS
from fewbits.kernels.ops.grids import Grids as Grids
from fewbits.kernels.ops.grids import search_grids as search_grids
from fewbits.kernels.storage.encoded import Encoded as Encoded
from fewbits.kernels.storage.transform import InputTransform as InputTransform

# isort: split
# Importing these completes the class with torch's hooks, its shortcuts, and pickling.
from fewbits.tensors.core import assembly as assembly
from fewbits.tensors.core import serialization as serialization
from fewbits.tensors.torch_ops import arrays as arrays
from fewbits.tensors.torch_ops import comparisons as comparisons
from fewbits.tensors.torch_ops import composites as composites
from fewbits.tensors.torch_ops import dispatch as dispatch
from fewbits.tensors.torch_ops import integer_sums as integer_sums
from fewbits.tensors.torch_ops import memory as memory
from fewbits.tensors.torch_ops import operators as operators
from fewbits.tensors.torch_ops import recurrent as recurrent
from fewbits.tensors.torch_ops import transforms as transforms
from fewbits.tensors.torch_ops import unfreezing as unfreezing
