"""Trains the transformer of precisions.py by the published 4-bit recipes, and plots the curves.

python examples/four_bit_training.py some-text.txt --plot curves.png
"""

from precisions import Setting, main

# Tseng, Yu and Park, "Training LLMs with MXFP4" (2025). Their forward pass is not in 4 bits.
MXFP4 = {
    "compute": {"forward": "bf16", "backward": "mxfp4"},
    "rounding": {"backward": "stochastic"},
    "hadamard": {"backward": 64},
}
# NVIDIA, "Pretraining Large Language Models with NVFP4" (2025). Square blocks give a weight the
# same values in both passes. The paper also keeps some of a deep model's last blocks wide.
NVFP4 = {
    "compute": {"activations": "nvfp4", "weights": "fp4:16x16:dq", "gradients": "nvfp4"},
    "rounding": {"gradients": "stochastic"},
    "hadamard": {"weight_gradient": 16},
    "overrides": {"lm_head": None},
}
SETTINGS = {
    "float32": Setting(),
    "bf16": Setting({"compute": "bf16"}),
    "fp8": Setting({"compute": "fp8"}),
    "mxfp4 everywhere, to nearest": Setting({"compute": "mxfp4"}),
    "mxfp4 everywhere, stochastic backward": Setting(MXFP4 | {"compute": "mxfp4"}),
    "mxfp4 backward, to nearest": Setting({"compute": MXFP4["compute"]}),
    "mxfp4 recipe": Setting(MXFP4),
    "nvfp4 recipe": Setting(NVFP4),
}

if __name__ == "__main__":
    main(SETTINGS, __doc__)
