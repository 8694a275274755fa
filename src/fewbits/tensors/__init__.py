"""The tensor class, and what torch does with it."""

# For the layers above, which know no kernels.
from fewbits.kernels.backends import round_to as round_to
from fewbits.kernels.encoded import Encoded as Encoded
from fewbits.kernels.tracing import is_traced as is_traced
from fewbits.kernels.tracing import one_node as one_node
from fewbits.kernels.tracing import traceable as traceable

# isort: split
# Importing these completes the class: its shortcuts, FSDP2's methods, and safe unpickling.
from fewbits.tensors import composites as composites
from fewbits.tensors import dispatch as dispatch
from fewbits.tensors import memory as memory
from fewbits.tensors import operators as operators
from fewbits.tensors import parts as parts
from fewbits.tensors import training as training
