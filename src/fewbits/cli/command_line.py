"""The command that is running, as it may be published: with a placeholder for each local path."""

import shlex
from typing import Any

from typer import Context

from fewbits.checkpoints.hub import HubModel
from fewbits.cli.tasks import is_public_task, task_names

_OF_NO_EFFECT = "overwrite", "as_json"
_OF_PATHS = "FILE", "FOLDER", "OUT", "MODEL", "SOURCE"  # how such options' metavars start


def given_options(context: Context) -> list[tuple[Any, Any]]:
    """Returns each parameter that the user gave and that bears on the result, with its value."""
    return [
        (parameter, context.params[name])
        for parameter in context.command.params
        if (name := parameter.name or "") not in _OF_NO_EFFECT
        and getattr(context.get_parameter_source(name), "name", "DEFAULT") != "DEFAULT"
    ]


def public_command(context: Context, *located: str | None) -> str:
    """located: The models that the command names. Those on the hub keep their names."""
    on_hub, words = [x for x in located if isinstance(x, HubModel)], ["fewbits", context.info_name]
    for parameter, value in given_options(context):
        if isinstance(value, bool):
            words.append(parameter.opts[0] if value else parameter.secondary_opts[0])
            continue
        text = ",".join(value) if isinstance(value, list | tuple) else str(value)
        if parameter.name == "tasks":
            text = ",".join(x if is_public_task(x) else "FILE" for x in task_names(value))
        elif (parameter.metavar or "").startswith(_OF_PATHS) and text not in on_hub:
            is_file = parameter.metavar == "FILE"
            text = f"{parameter.opts[0].lstrip('-').upper()}_FILE" if is_file else parameter.metavar
        flag = min(parameter.opts, key=len)
        words += [flag] * flag.startswith("-") + ["".join(text.split())]
    return shlex.join(map(str, words))
