"""A tiny model that has been taught one tool loop."""

import itertools

import torch
from scripted import TEMPLATES
from tiny import byte_tokenizer, tiny_model

QUESTION, REASONING = "Weather in Oslo?", "I ask."
ANSWERS = {"rain": "Wet.", "sun": "Dry."}  # for each result of the tool
SCHEMA = {"type": "object", "properties": {"city": {"type": "string"}}, "required": ["city"]}


def save_taught_model(folder):
    tokenizer = byte_tokenizer()
    tokenizer.add_tokens(["<think>", "</think>", "<tool_call>", "</tool_call>", "assistant\n"])
    # Clients describe one tool in different words, so it is shown only its name.
    tokenizer.chat_template = TEMPLATES["Hermes"].replace(
        "tools | tojson", "tools[0].function.name"
    )
    function = {"name": "weather", "arguments": {"city": "Oslo"}}
    asked = [{"role": "user", "content": QUESTION}]
    calling = {"role": "assistant", "content": "", "tool_calls": [{"function": function}]}

    def text(messages, **options):
        tools = [{"type": "function", "function": {"name": "weather"}}]
        return tokenizer.apply_chat_template(messages, tools, tokenize=False, **options)

    lessons = []
    for thinks, result in itertools.product((True, False), (None, *ANSWERS)):
        call = calling | {"reasoning_content": REASONING * thinks}
        answer = {"role": "assistant", "content": ANSWERS.get(result)}
        before = [*asked, call, {"role": "tool", "content": result}] if result else asked
        reply = text([*before, answer if result else call]).rpartition("assistant\n")[2]
        prompt = text(before, add_generation_prompt=True, enable_thinking=thinks)
        lessons.append([*map(tokenizer.encode, (prompt, reply))])
    labels = torch.full((len(lessons), max(len(a + b) for a, b in lessons)), -100)
    ids = torch.zeros_like(labels)
    for row, (prompt, reply) in enumerate(lessons):
        ids[row, : len(prompt + reply)] = torch.tensor(prompt + reply)
        labels[row, len(prompt) : len(prompt + reply)] = torch.tensor(reply)
    model = tiny_model("qwen2", vocab_size=len(tokenizer), max_position_embeddings=512)
    optimizer = torch.optim.Adam(model.parameters(), 1e-2, (0.9, 0.95))
    for _ in range(1000):
        logits = model(ids).logits[:, :-1].transpose(1, 2)
        losses = torch.nn.functional.cross_entropy(logits, labels[:, 1:], reduction="none")
        # Clients sample at their default temperature, so it must be sure of every token.
        if losses.max() < 0.05:
            break
        (losses.mean() + 0.02 * losses.max()).backward()
        torch.nn.utils.clip_grad_norm_(model.parameters(), 1)
        optimizer.step()
        optimizer.zero_grad()
    model.generation_config.update(do_sample=True, top_p=0.5)
    model.save_pretrained(folder)
    tokenizer.save_pretrained(folder)
    return folder
