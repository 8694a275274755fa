"""Run under torchrun by test_sharded_training.py. It saves what each case gave."""

import math
import os
import sys
import warnings
from pathlib import Path
from unittest import mock

import peft
import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from tiny import tiny_model, token_ids
from torch.distributed.checkpoint.state_dict import get_state_dict, set_state_dict
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor import DTensor

import fewbits as fb

GATHER = "all_gather_single" if hasattr(dist, "all_gather_single") else "all_gather_into_tensor"
CASES = {
    "int8 state": ({}, "int8", None),
    "float32 state": ({}, "float32", None),
    "every role": (
        {"weights": "int8", "saved_activations": "int8", "compute": "tf32"},
        "bf16",
        None,
    ),
    "qlora": ({}, "int8", "nf4:g32:dq"),
    "qlora, 2-D blocks": ({}, "float32", "fp8:16x32"),
    "qlora, a residual": ({}, "float32", "int8"),
}


class Run:
    def __init__(self, case, way=None):
        types, state, packed = CASES[case]
        model = tiny_model(vocab_size=259, intermediate_size=97)  # which two ranks share unevenly
        layers, self.base = model.model.layers, model
        if packed:
            table = "tcq4:residual=1/4" if "residual" in case else fb.Recipe().embeddings
            fb.quantize_model(model, fb.Recipe(packed, table, compute=None), distributed=False)
            torch.manual_seed(0)
            config = peft.LoraConfig(r=4, target_modules="all-linear", init_lora_weights=False)
            model = peft.get_peft_model(model, config)
        self.model = fb.training.prepare(model, **types)
        if way == "ddp":
            self.model = torch.nn.parallel.DistributedDataParallel(model)
        for module in [*layers, model] if way == "fsdp" else ():
            fully_shard(module)
        self.trained = [p for p in self.model.parameters() if p.requires_grad]
        self.optimizer = fb.training.AdamW(self.trained, lr=1e-3, eps=1e-6, state=state)

    def backward(self, step):
        ids = token_ids(8, 4, 16)[step]
        ids = ids.chunk(2)[dist.get_rank()] if dist.is_initialized() else ids
        self.optimizer.zero_grad()
        self.model(ids, labels=ids, use_cache=False).loss.backward()

    def train(self, steps):
        for step in steps:
            self.backward(step)
            self.optimizer.step()
        whole = (p.full_tensor() if isinstance(p, DTensor) else p for p in self.trained)
        return torch.cat([p.detach().flatten() for p in whole])

    def state(self):
        return dict(zip("mo", get_state_dict(self.model, self.optimizer), strict=True))

    def load(self, folder):
        dcp.load(state := self.state(), checkpoint_id=folder)
        set_state_dict(
            self.model, self.optimizer, model_state_dict=state["m"], optim_state_dict=state["o"]
        )
        return self


def packed_facts(run):
    """What a sharded packed weight holds between steps, and what the layer is given in one."""
    layer, seen = run.base.model.layers[0].mlp.up_proj.base_layer, []
    with (
        layer.register_forward_pre_hook(lambda m, _: seen.append((m.weight, m.weight.codes()))),
        mock.patch.object(dist, GATHER, wraps=getattr(dist, GATHER)) as gather,
    ):
        run.backward(0)
    ((gathered, codes),) = seen
    return {
        "is packed": isinstance(layer.weight.to_local(), fb.Tensor),
        "bytes after": gathered._codes.untyped_storage().nbytes(),
        "carried as": {str(call.args[1].dtype) for call in gather.call_args_list},
        "codes": codes,
    }


def gloo_with_one_worker(store, rank, size, timeout):
    """gloo's two workers write the last collective's name into one string, without a lock.

    The name of DTensor's all-gather is long enough to be on the heap, which the race corrupts.
    """
    options = dist.ProcessGroupGloo._Options()
    options._devices = [dist.ProcessGroupGloo.create_device(hostname="127.0.0.1")]
    options._threads, options._timeout = 1, timeout
    return dist.ProcessGroupGloo(store, rank, size, options)


def main(folder):
    warnings.simplefilter("ignore")
    dist.Backend.register_backend("serial_gloo", gloo_with_one_worker, devices=["cpu"])
    dist.init_process_group("serial_gloo")
    results = {}
    for case in CASES:
        results[case, "ddp"] = Run(case, "ddp").train(range(4))
        run = Run(case, "fsdp")
        run.train(range(2))
        dcp.save(run.state(), checkpoint_id=folder / case)
        results[case, "fsdp"] = run.train(range(2, 4))
        results[case, "resumed"] = Run(case, "fsdp").load(folder / case).train(range(2, 4))
        if case == "qlora":
            results["packed"] = packed_facts(run)
    run = Run("int8 state", "fsdp")
    before = run.train([0])
    if dist.get_rank() == 1:
        run.trained[0].grad.to_local()[0, 0] = math.nan
    run.optimizer.step()
    results["skipped"] = torch.equal(run.train([]), before)
    torch.save(results, folder / f"{dist.get_rank()}.pt")
    dist.barrier()
    # FSDP's mesh keeps the group's worker alive, and it aborts the process if it frees a tensor
    # while Python shuts down.
    os._exit(0)


if __name__ == "__main__":
    main(Path(sys.argv[1]))
