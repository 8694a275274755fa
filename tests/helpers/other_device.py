"""A stand-in for an accelerator, so that code which mixes devices fails without one.

Its tensors hold CPU tensors. As a GPU does, it refuses CPU operands; as Apple's does, float64.
Run by test_devices.py, since a process cannot take back a device that it has registered.
"""

import json
import sys
import warnings
from pathlib import Path

import torch
from torch.utils import _pytree as pytree
from torch.utils._python_dispatch import return_and_correct_aliasing
from torch.utils.backend_registration import _setup_privateuseone_for_python_backend

_setup_privateuseone_for_python_backend("other")
torch.other.get_amp_supported_dtype = lambda: [torch.bfloat16]
torch.other._is_in_bad_fork = lambda: False
torch.other.manual_seed_all = lambda _: None
aten, DEVICE = torch.ops.aten, torch.device("other:0")
_TAKE_CPU_OPERANDS = aten.copy_, aten.index, aten.index_put_, aten.index_put, aten._index_put_impl_


class Held(torch.Tensor):
    __torch_function__ = torch._C._disabled_torch_function_impl

    def __new__(cls, values):
        if values.dtype == torch.float64:
            raise TypeError("this device has no float64")
        geometry = values.shape, values.stride(), values.storage_offset()
        tensor = cls._make_wrapper_subclass(cls, *geometry, dtype=values.dtype, device=DEVICE)
        tensor.values_ = values
        return tensor

    def __repr__(self):
        return f"Held({self.values_})"

    def __reduce_ex__(self, protocol):
        return Held, (self.values_,)

    def tolist(self):
        return self.values_.tolist()

    def data_ptr(self):
        return self.values_.data_ptr()

    def __deepcopy__(self, memo):
        twin = self.detach().clone().requires_grad_(self.requires_grad)
        twin.__dict__ = self.__dict__ | twin.__dict__
        return twin

    @classmethod
    def __torch_dispatch__(cls, func, types, args=(), kwargs=None):
        if any(kind is not Held and issubclass(kind, torch.Tensor) for kind in types):
            return NotImplemented
        return run(func, *args, **kwargs or {})


def run(func, *args, **kwargs):
    tensors = [t for t in pytree.tree_leaves((args, kwargs)) if isinstance(t, torch.Tensor)]
    is_mixed = any(not isinstance(t, Held) and t.ndim for t in tensors)
    is_allowed = func.overloadpacket in _TAKE_CPU_OPERANDS and (
        isinstance(args[0], Held) or func.overloadpacket is aten.copy_
    )
    if is_mixed and not is_allowed:
        raise RuntimeError(f"{func} has operands on two devices")
    target = kwargs.get("device") or DEVICE
    plain_args, plain = pytree.tree_map_only(Held, lambda t: t.values_, (args, kwargs))
    out = func(*plain_args, **plain | ({"device": "cpu"} if kwargs.get("device") else {}))
    if target.type != DEVICE.type:
        return out.to(target) if isinstance(out, torch.Tensor) else out
    if func is aten.copy_.default:
        return args[0]
    out = pytree.tree_map_only(torch.Tensor, Held, out)
    is_alias = func.is_view or func._schema.is_mutable
    return return_and_correct_aliasing(func, args, kwargs, out) if is_alias else out


torch.serialization.add_safe_globals([Held])
_library = torch.library.Library("aten", "IMPL")
for _name in (
    "empty.memory_format",
    "empty_strided",
    "arange",
    "arange.start",
    "arange.start_step",
    "eye",
):
    _packet, _, _overload = _name.partition(".")
    _func = getattr(getattr(aten, _packet), _overload or "default")
    _library.impl(_name, lambda *a, func=_func, **k: run(func, *a, **k), "PrivateUse1")
_library.impl(
    "_copy_from", lambda source, to, _=False: run(aten.copy_.default, to, source), "PrivateUse1"
)


def main(scratch):
    import peft
    from tiny import byte_tokenizer, tiny_model, token_ids

    import fewbits as fb
    from fewbits.cli.main import main as command
    from fewbits.evaluation import throughput
    from fewbits.models.export.target import Target

    source, here = f"{scratch}/original", ["--device=other", "--json"]
    tiny_model(num_hidden_layers=1).save_pretrained(source)
    byte_tokenizer().save_pretrained(source)
    Target.candidates = "int4:g32", "int8:g32"  # each operator is slow here
    throughput._REPLY_TOKENS = 2
    short = ["--max-tokens=32", "--calibration-tokens=8", "--context=32", *here]
    for arguments in (
        [
            "quantize",
            source,
            "-o",
            f"{scratch}/0",
            "--bits=8",
            "--kv-cache=fp8",
            "--stream",
            *short,
        ],
        ["generate", f"{scratch}/0", "Hi", "--top-k=5", "--max-new-tokens=3", *here],
        ["compare", source, "nf4", f"{scratch}/0", f"--html={scratch}/page.html", *short],
    ):
        assert not command(arguments)

    warnings.simplefilter("ignore")
    torch.autograd.set_multithreading_enabled(False)
    ids, losses = token_ids(2, 16).to(DEVICE), []
    whole = fb.training.prepare(
        tiny_model(num_hidden_layers=1).to(DEVICE), compute="fp8", gradients="int8", weights="int8"
    )
    packed = fb.quantize_model(tiny_model("gpt2", n_layer=1), "nf4").to(DEVICE)
    for model in whole, peft.get_peft_model(packed, peft.LoraConfig(target_modules="all-linear")):
        optimizer = fb.training.AdamW(model.parameters(), lr=0.01)
        with fb.training.range_report(model, "fp16") as report:
            for _ in range(2):
                losses.append((loss := model(ids, labels=ids).loss).item())
                loss.backward()
                optimizer.step()
        assert report.rows
    Path(scratch, "losses.json").write_text(json.dumps(losses))


if __name__ == "__main__":
    main(*sys.argv[1:])
