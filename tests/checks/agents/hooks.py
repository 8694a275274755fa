"""Keeps schemathesis's requests short, and lets them reach a model."""

import schemathesis

LIMITS = {"/v1/responses": "max_output_tokens", "/v1/chat/completions": "max_tokens"}
LIMITS |= dict.fromkeys(("/v1/completions", "/v1/messages"), "max_tokens")


@schemathesis.hook
def before_call(context, case, kwargs):
    if not isinstance(body := case.body, dict):
        return
    if isinstance(body.get("model"), str):
        del body["model"]
    if name := LIMITS.get(case.path):
        body.pop("max_completion_tokens", None)
        if body.get(name) is None or (type(body[name]) is int and body[name] > 2):
            body[name] = 2
        if type(body.get("n")) is int and 2 < body["n"] <= 128:
            body["n"] = 2
