"""How a run was asked for, from what Hydra knows of it."""

from hydra.conf import HydraConf
from hydra.core.override_parser.overrides_parser import OverridesParser

from pgolf.runs.invocation import LAUNCH_ONLY, Invocation

_INHERITED = "data", "model", "train"  # a checkpoint replaces the default choice of these groups


def invocation_of(hydra: HydraConf, command: str, own: list[str], arguments: list[str]) -> Invocation:
    """`own` is this run's overrides, and `arguments` the whole command line, which tells which of them are swept."""
    parse = OverridesParser.create().parse_override
    overrides = {key_of(override): override for override in own}
    for key in LAUNCH_ONLY:
        overrides.pop(key, None)
    sweep_file = [f"{key}={values}" for key, values in (hydra.sweeper.get("params") or {}).items()]
    asked = {key_of(text): text for text in (*sweep_file, *arguments) if "=" in text}  # the command line wins
    swept = [text for key, text in overrides.items() if key in asked and parse(asked[key]).is_sweep_override()]
    unused = _INHERITED if command in ("eval", "quantize", "audit") else ()
    choices = {
        group: choice
        for group, choice in hydra.runtime.choices.items()
        if group.isidentifier() and (group in overrides or group not in unused)  # nested groups follow their parent
    }
    given = {key: parse(text).value() for key, text in overrides.items()}
    return Invocation(choices, given, " ".join(swept) or None, overrides=list(overrides.values()))


def key_of(override: str) -> str:
    return override.partition("=")[0].lstrip("+~")
