"""Trains small models with recurrent layers on WikiText-2, as ordinary transformers folders.

They show how errors move through a recurrent state, without the weights of a large model. Each
learns from the validation split, so that the test split is left to measure on.
"""

import argparse
import copy
import math
import sys
import time
from pathlib import Path

import texts
import torch
import transformers
from tokenizers import Tokenizer, decoders, models, pre_tokenizers, trainers
from torch import nn
from torch.nn import functional
from transformers.models.qwen3_5.modeling_qwen3_5 import Qwen3_5DecoderLayer, Qwen3_5RMSNorm

from fewbits.utils.files import staged

_COMMON = {
    "vocab_size": 512, "hidden_size": 128, "num_hidden_layers": 4, "intermediate_size": 384,
    "num_attention_heads": 4, "num_key_value_heads": 2, "max_position_embeddings": 8192,
    "tie_word_embeddings": True, "bos_token_id": 0, "eos_token_id": 0, "pad_token_id": 0,
}  # fmt: skip
CONFIGS = {
    "qwen3.5": {
        "model_type": "qwen3_5_text", "layer_types": ["linear_attention"] * 3 + ["full_attention"],
        "linear_key_head_dim": 32, "linear_value_head_dim": 32, "linear_num_key_heads": 2,
        "linear_num_value_heads": 4, "head_dim": 32, "mtp_num_hidden_layers": 1,
        "rope_parameters": {
            "rope_type": "default", "rope_theta": 1e7, "partial_rotary_factor": 0.25,
            "mrope_section": [2, 1, 1], "mrope_interleaved": True,
        },
    },
    "granite4": {
        "model_type": "granitemoehybrid", "layer_types": ["mamba", "mamba", "attention", "mamba"],
        "mamba_n_heads": 8, "mamba_d_head": 32, "mamba_d_state": 32, "mamba_chunk_size": 32,
        "num_local_experts": 0, "num_experts_per_tok": 0, "shared_intermediate_size": 384,
        "position_embedding_type": "nope", "attention_multiplier": 32**-0.5,
    },
    "lfm2": {
        "model_type": "lfm2", "layer_types": ["conv", "conv", "full_attention", "conv"],
        "block_auto_adjust_ff_dim": False,
    },
}  # fmt: skip
# The last steps take one long window each, so that the model also works late in a long text.
_SHORT_STEPS, _LONG_STEPS, _SHORT, _LONG = 580, 20, (4, 256), (1, 4096)
_RATE, _WARM_STEPS, _DROPOUT, _PREDICTOR_WEIGHT = 3e-3, 30, 0.1, 0.3


class _Predictor(nn.Module):
    """Qwen3.5's multi-token prediction head, with the names of Qwen's checkpoints."""

    def __init__(self, config) -> None:
        super().__init__()
        width, config = config.hidden_size, copy.copy(config)
        config.layer_types = ["full_attention"]
        self.pre_fc_norm_embedding, self.pre_fc_norm_hidden, self.norm = (
            Qwen3_5RMSNorm(width, config.rms_norm_eps) for _ in range(3)
        )
        self.fc = nn.Linear(2 * width, width, bias=False)
        self.layers = nn.ModuleList([Qwen3_5DecoderLayer(config, 0)])

    def forward(self, body, hidden: torch.Tensor, next_ids: torch.Tensor) -> torch.Tensor:
        embedded = self.pre_fc_norm_embedding(body.embed_tokens(next_ids))
        x = self.fc(torch.cat([embedded, self.pre_fc_norm_hidden(hidden)], -1))
        positions = torch.arange(x.shape[1]).expand(3, len(x), -1)
        return self.norm(self.layers[0](x, position_embeddings=body.rotary_emb(x, positions)))


def _tokenizer():
    core = Tokenizer(models.BPE())
    core.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    core.decoder = decoders.ByteLevel()
    trainer = trainers.BpeTrainer(
        vocab_size=_COMMON["vocab_size"],
        special_tokens=["<|endoftext|>"],
        initial_alphabet=pre_tokenizers.ByteLevel.alphabet(),
        show_progress=False,
    )
    core.train_from_iterator([texts.wikitext("valid")], trainer)
    return transformers.PreTrainedTokenizerFast(
        tokenizer_object=core, bos_token="<|endoftext|>", eos_token="<|endoftext|>"
    )


def _spread_decays(model) -> None:
    """Starts each layer's heads with memories of 2 to 2,000 tokens, so that errors can build up."""
    for mixer in model.modules():
        if hasattr(mixer, "A_log"):
            step = 0.05
            memories = torch.logspace(math.log10(2), math.log10(2000), len(mixer.A_log))
            mixer.dt_bias.data.fill_(math.log(math.expm1(step)))
            mixer.A_log.data.copy_(-(step * memories).log())


def _losses(model, predictor, windows: torch.Tensor) -> list[torch.Tensor]:
    """Returns the cross-entropy of the next token, and with a predictor that of the one after."""
    embedded = model.model.embed_tokens(windows[:, :-2])
    embedded = functional.dropout(embedded, _DROPOUT, model.training)
    states = [model.model(inputs_embeds=embedded, use_cache=False).last_hidden_state]
    if predictor:
        states.append(predictor(model.model, states[0], windows[:, 1:-1]))
    return [
        functional.cross_entropy(model.lm_head(state).flatten(0, 1), wanted.flatten())
        for state, wanted in zip(states, (windows[:, 1:-1], windows[:, 2:]), strict=False)
    ]


@torch.enable_grad()
def _train(name: str, folder: Path) -> None:
    torch.manual_seed(0)
    tokenizer = _tokenizer()
    ids = torch.tensor(tokenizer(texts.wikitext("valid")).input_ids)
    config = transformers.AutoConfig.for_model(**_COMMON | CONFIGS[name])
    model = transformers.AutoModelForCausalLM.from_config(config)
    predictor = _Predictor(model.config) if "mtp_num_hidden_layers" in CONFIGS[name] else None
    _spread_decays(model)
    parameters = [*model.parameters(), *(predictor.parameters() if predictor else ())]
    groups = [
        {"params": [each for each in parameters if each.ndim == 2], "weight_decay": 0.3},
        {"params": [each for each in parameters if each.ndim != 2], "weight_decay": 0.0},
    ]
    optimizer = torch.optim.AdamW(groups, _RATE, (0.9, 0.95), fused=True)
    steps, start = _SHORT_STEPS + _LONG_STEPS, time.process_time()
    schedule = torch.optim.lr_scheduler.LambdaLR(
        optimizer, lambda step: min((step + 1) / _WARM_STEPS, 1 - step / steps)
    )
    for step in range(steps):
        count, length = _SHORT if step < _SHORT_STEPS else _LONG
        starts = torch.randint(len(ids) - length - 2, (count, 1))
        losses = _losses(model, predictor, ids[starts + torch.arange(length + 2)])
        (losses[0] + _PREDICTOR_WEIGHT * sum(losses[1:])).backward()
        nn.utils.clip_grad_norm_(parameters, 1.0)
        optimizer.step()
        optimizer.zero_grad()
        schedule.step()
        if step % 20 == 19:
            seconds = time.process_time() - start
            print(
                f"{name}: step {step + 1}, loss {losses[0]:.2f}, {seconds:.0f} s", file=sys.stderr
            )
    with torch.no_grad():
        test = torch.tensor([tokenizer(texts.wikitext()).input_ids[:4002]])
        figures = (f"{loss:.2f}" for loss in _losses(model.eval(), predictor, test))
    print(f"{name}: loss on the test split", *figures, file=sys.stderr)
    head = predictor.state_dict(prefix="mtp.") if predictor else {}
    model.save_pretrained(folder, state_dict=model.state_dict() | head)
    tokenizer.save_pretrained(folder)


def trained(keep: Path, name: str) -> Path:
    """Returns the folder of one of CONFIGS, after training the model if `keep` lacks it."""
    if not (folder := keep / "small-hybrids" / name).exists():
        folder.parent.mkdir(parents=True, exist_ok=True)
        # A head that forgets quickly fills its decays with subnormal numbers, which are slow.
        torch.set_flush_denormal(True)
        with staged(folder, overwrite=True) as temporary:
            _train(name, temporary)
        torch.set_flush_denormal(False)
    return folder


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="*", help=f"default: all, which are {', '.join(CONFIGS)}")
    parser.add_argument("--keep", type=Path, metavar="FOLDER", required=True)
    arguments = parser.parse_args()
    if unknown := set(arguments.names) - CONFIGS.keys():
        parser.error(f"there is no model {', '.join(sorted(unknown))}")
    for name in arguments.names or CONFIGS:
        print(trained(arguments.keep, name))


if __name__ == "__main__":
    main()
