"""An engine whose model is a script, and a chat template for each form of calls and reasoning."""

from functools import cache

import numpy as np
from tiny import byte_tokenizer, trained_tokenizer
from tokenizers import AddedToken

from fewbits.inference.tool_calls import TemplateParser
from fewbits.runtime.chat_requests import ChatFormat, ChatRequest
from fewbits.runtime.engine import EngineLoop
from fewbits.runtime.forms.table import MARKER
from fewbits.runtime.requests import ModelSettings, Settings
from fewbits.runtime.runner import Runner
from fewbits.runtime.scheduler import Scheduler
from fewbits.runtime.store import Store
from fewbits.runtime.text.detokenizer import token_bytes

_TAG = b"</parameter>"  # Chance alone would never spell it.


class Script(Runner):
    """Writes `text` for as long as it may, and then tokens at random, with short ones likelier."""

    def __init__(self, tokenizer):
        self.vocabulary, self._end = len(tokenizer), tokenizer.eos_token_id
        self._bytes = [token_bytes(tokenizer, token) for token in range(len(tokenizer))]
        self.ids = {data: token for token, data in enumerate(self._bytes)}
        closers = b'"', b"}", b"]", b",", b")", b"'", b"<", b"\n"
        self._bias = np.array([3.0 * (x in closers) for x in self._bytes], np.float32)
        self._bias[[*tokenizer.added_tokens_decoder]] = 3
        self.text, self.start, self.passes, self.random = "", 0, 0, np.random.default_rng(0)

    def run(self, chunks, places):
        self.passes, rows = self.passes + 1, []
        for sequence, tokens, wanted, *_ in chunks:
            known = [*sequence.tokens[: sequence.computed], *tokens]
            rows += (self._row(known[self.start : len(known) - i]) for i in range(wanted)[::-1])
        return np.array(rows, np.float32).reshape(-1, self.vocabulary)

    def _row(self, reply):
        row = self.random.gumbel(size=self.vocabulary) + self._bias
        done, text = b"".join(self._bytes[token] for token in reply), self.text.encode()
        if text and text.startswith(done):
            rest = text[len(done) :]
            for length in range(1, min(len(rest), 32) + 1):
                row[self.ids.get(rest[:length], [])] = 100 + 20 * length
            row[self._end] += 100 * (not rest)
        elif (
            _TAG.startswith(begun := b"<" + done.rpartition(b"<")[2])
            and begun != _TAG
            and done.endswith(begun)
        ):
            row[self.ids[_TAG[len(begun) :][:1]]] += 20
        return row


class Scripted(EngineLoop):
    def __init__(self, tokenizer, context=100_000):
        self.script, self.tokenizer = Script(tokenizer), tokenizer
        scheduler = Scheduler(self.script, Store(self.script, 1e9, True), None, 4)
        settings = ModelSettings([tokenizer.eos_token_id])
        super().__init__(lambda: scheduler, tokenizer, lambda: settings, context, 12)
        self.format = ChatFormat(tokenizer, TemplateParser)

    def submit(self, requests, listener=None):
        prompt = requests[0][0]
        self.prompt = (
            self.tokenizer.encode(prompt)
            if isinstance(prompt, str)
            else getattr(prompt, "ids", prompt)
        )
        self.script.start, self.script.passes = len(self.prompt), 0
        return super().submit(requests, listener)

    def finish(self, request, text):
        self.script.text = text
        (job,) = self.submit([request])
        while not job.has_ended:
            self.step()
        return job.result()

    def complete(self, text="", most=300, **settings):
        return self.finish(([1], Settings(most, **settings)), text)

    def chat(self, text="", messages=None, settings=None, most=600, **fields):
        request = ChatRequest(messages or [{"role": "user", "content": "Hi"}], **fields)
        return self.finish(self.format.prepare(request, Settings(most, **settings or {})), text)

    @property
    def prompt_text(self):
        return self.tokenizer.decode(self.prompt)


def _template(calls, reasoning="", tools="{{ tools | tojson }}", opening=""):
    return (
        f"{{% if tools %}}{tools}{{% endif %}}{{% for m in messages %}}<s>{{{{ m.role }}}}\n"
        f"{{% if m.reasoning_content %}}{reasoning}{{% endif %}}{{{{ m.content }}}}"
        f"{{% if m.tool_calls %}}{calls}{{% endif %}}</s>{{% endfor %}}"
        f"{{% if add_generation_prompt %}}<s>assistant\n{opening}{{% endif %}}"
    )


def _each(call, between=""):
    return (
        f"{{% for c in m.tool_calls %}}{{% set f = c.function %}}{call}"
        f"{{{{ '' if loop.last else '{between}' }}}}{{% endfor %}}"
    )


def _pairs(pair, between=""):
    last = f"{{{{ '' if loop.last else '{between}' }}}}"
    return f"{{% for k, v in f.arguments | items %}}{pair}{last}{{% endfor %}}"


_THINK = "<think>\n{{ m.reasoning_content }}\n</think>\n\n"
_SWITCH = "{{ '<think>\n\n</think>\n\n' if enable_thinking is false }}"
_JSON, _BARE = "{{ f | tojson }}", "{{ v if v is string else v | tojson }}"
_GEMMA = (
    '{% macro value(v) %}{% if v is string %}<|"|>{{ v }}<|"|>{% elif v is mapping %}'
    "{{ '{' }}{% for k, x in v | dictsort %}{{ k }}:{{ value(x) }}{{ ',' if not loop.last }}"
    "{% endfor %}}{% elif v is iterable %}[{% for x in v %}{{ value(x) }}"
    "{{ ',' if not loop.last }}{% endfor %}]"
    "{% else %}{{ v | tojson }}{% endif %}{% endmacro %}"
)
# Each writes calls as the family's own template does. `make agents` checks the real ones.
TEMPLATES = {
    "Hermes": _template(
        _each(f"<tool_call>\n{_JSON}\n</tool_call>", "\n"), _THINK, opening=_SWITCH
    ),
    "Qwen XML": _template(
        _each(
            "<tool_call>\n<function={{ f.name }}>\n"
            + _pairs(f"<parameter={{{{ k }}}}>\n{_BARE}\n</parameter>\n")
            + "</function>\n</tool_call>",
            "\n",
        ),
        _THINK,
    ),
    "GLM 4.7": _template(
        _each(
            "<tool_call>{{ f.name }}"
            + _pairs(f"<arg_key>{{{{ k }}}}</arg_key><arg_value>{_BARE}</arg_value>")
            + "</tool_call>"
        )
    ),
    "Gemma 4": _GEMMA
    + _template(
        _each("<|tool_call>call:{{ f.name }}{{ value(f.arguments) }}<tool_call|>"),
        "<|channel>thought\n{{ m.reasoning_content }}\n<channel|>",
    ),
    "Mistral": _template(
        _each("[TOOL_CALLS]{{ f.name }}[ARGS]{{ f.arguments | tojson }}"),
        "[THINK]{{ m.reasoning_content }}[/THINK]",
    ),
    "Mistral JSON": _template(f"[TOOL_CALLS][{_each(_JSON, ', ')}]"),
    "Llama 3": _template(
        _each('{"name": "{{ f.name }}", "parameters": {{ f.arguments | tojson }}}')
    ),
    "LFM2": _template(
        "<|tool_call_start|>["
        + _each("{{ f.name }}(" + _pairs("{{ k }}={{ ([v] | string)[1:-1] }}", ", ") + ")", ", ")
        + "]<|tool_call_end|>"
    ),
}
HARMONY = (
    "{{ tools | tojson if tools }}{% for m in messages %}<|start|>{{ m.role }}"
    "{% if m.reasoning_content %}<|channel|>analysis<|message|>{{ m.reasoning_content }}<|end|>"
    "<|start|>assistant{% endif %}{% if m.tool_calls %}{% set f = m.tool_calls[0].function %}"
    " to=functions.{{ f.name }}<|channel|>commentary json<|message|>{{ f.arguments | tojson }}</s>"
    "{% elif m.role == 'assistant' %}<|channel|>final<|message|>{{ m.content }}</s>"
    "{% else %}<|message|>{{ m.content }}<|end|>{% endif %}{% endfor %}"
    "{% if add_generation_prompt %}<|start|>assistant{% endif %}{# <|constrain|> #}"
)
TEMPLATES["Harmony"] = HARMONY
PLAIN = _template("", tools="")


@cache
def engine_with(template, has_tokens=True, kind="bytes"):
    """has_tokens: whether the template's markers are tokens. Those with a bar are special."""
    tokenizer = byte_tokenizer() if kind == "bytes" else trained_tokenizer(kind)
    names = [x for x in dict.fromkeys(MARKER.findall(template)) if x not in ("<s>", "</s>")]
    names = [x for x in names if "parameter" not in x and "function" not in x] * has_tokens
    tokenizer.add_tokens([AddedToken(x, special="|" in x, normalized=False) for x in names])
    tokenizer.chat_template = template
    return Scripted(tokenizer)


def tool(name, strict=None, required=(), **properties):
    schema = {"type": "object", "properties": properties, "required": [*required]}
    return {"type": "function", "function": {"name": name, "parameters": schema, "strict": strict}}


def as_written(engine, reply, tools):
    """Returns a reply as the chat template itself writes it."""
    asked, render = [{"role": "user", "content": "Hi"}], engine.tokenizer.apply_chat_template
    before = render(asked, tools=tools, add_generation_prompt=True, tokenize=False)
    return (
        render([*asked, reply], tools=tools, tokenize=False)
        .removeprefix(before)
        .removesuffix("</s>")
    )
