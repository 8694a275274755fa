"""Fine-tunes a 4-bit model on a text file, through LoRA adapters. It needs `pip install peft`.

python examples/qlora.py some-text.txt -o adapters
"""

import argparse
from pathlib import Path

import peft
import torch
from transformers import AutoTokenizer

import fewbits as fb


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("text", type=Path)
    parser.add_argument("-o", "--output", type=Path, required=True, help="a new folder")
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--weights", default="nf4", help="ignored for a quantized model")
    parser.add_argument("--steps", type=int, default=40)
    parser.add_argument("--context", type=int, default=128)
    options = parser.parse_args()
    if options.output.exists():
        parser.error(f"{options.output} exists; choose another name")
    tokenizer = AutoTokenizer.from_pretrained(options.model)
    ids = tokenizer(options.text.read_text(encoding="utf-8-sig"), verbose=False).input_ids
    if len(ids) < 4 * options.context:
        parser.error(f"the text has {len(ids)} tokens; it takes {4 * options.context}")
    windows = torch.tensor(ids).unfold(0, options.context, options.context)
    held_out, windows = windows[:2], windows[2:]

    torch.manual_seed(0)
    base = fb.load_model(options.model)
    if not hasattr(base.config, "quantization_config"):
        fb.quantize_model(base, options.weights)
    fb.save_model(base, options.output / "base")
    model = peft.get_peft_model(base, peft.LoraConfig(r=16, target_modules="all-linear"))
    optimizer = fb.training.AdamW([p for p in model.parameters() if p.requires_grad], lr=5e-4)

    def held_out_loss(model: torch.nn.Module) -> float:
        with torch.no_grad():
            return float(model.eval()(held_out, labels=held_out).loss)

    print(f"Held-out loss before: {held_out_loss(model):.3f}")
    for step in range(1, options.steps + 1):
        batch = windows[torch.randint(len(windows), (2,))]
        loss = model.train()(batch, labels=batch, use_cache=False).loss
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        if step % 10 == 0:
            print(f"Step {step}: {loss.item():.3f}", flush=True)
    print(f"Held-out loss after: {held_out_loss(model):.3f}")
    model.save_pretrained(options.output / "adapters")

    merged = model.merge_and_unload().dequantize()
    for part in merged, tokenizer:
        part.save_pretrained(options.output / "merged")
    print(f"Held-out loss, merged: {held_out_loss(merged):.3f}")
    print(f"To make it small again: fewbits quantize {options.output / 'merged'} -o tuned")


if __name__ == "__main__":
    main()
