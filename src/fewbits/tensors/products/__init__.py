"""Matrix products: `plan` chooses the kernels, and `product` and `linear` run the plan."""
