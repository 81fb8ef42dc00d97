"""A run's origin, from what Hydra knows of it."""

from hydra.conf import HydraConf
from hydra.core.override_parser.overrides_parser import OverridesParser

from pgolf.report.origin import Origin

_INHERITED = "data", "model", "train"  # a checkpoint replaces the default choice of these groups


def origin_of(hydra: HydraConf, command: str, arguments: list[str]) -> Origin:
    """`arguments` is the whole command line: Hydra tells an arm its own values, but not which ones are swept."""
    parse = OverridesParser.create().parse_override
    overrides = {_key(override): override for override in hydra.overrides.task}
    sweep_file = [f"{key}={values}" for key, values in (hydra.sweeper.get("params") or {}).items()]
    asked = {_key(text): text for text in (*sweep_file, *arguments) if "=" in text}  # the command line wins
    swept = [text for key, text in overrides.items() if key in asked and parse(asked[key]).is_sweep_override()]
    unused = _INHERITED if command in ("eval", "quantize", "audit") else ()
    choices = {
        group: choice
        for group, choice in hydra.runtime.choices.items()
        if group.isidentifier() and (group in overrides or group not in unused)  # nested groups follow their parent
    }
    return Origin(choices, {key: parse(text).value() for key, text in overrides.items()}, " ".join(swept) or None)


def _key(override: str) -> str:
    return override.partition("=")[0].lstrip("+~")
