"""The functions that the files of conf/ call, as ${name:arguments}."""

from typing import Any

from omegaconf import DictConfig, ListConfig, Node, OmegaConf


def register_resolvers() -> None:
    for resolver in (tuned, unless, share, least, last_layers):
        OmegaConf.register_new_resolver(resolver.__name__, resolver, replace=True)


def tuned(default: Any, *, _node_: Node, _root_: DictConfig) -> Any:
    """KEY: ${tuned:a} is a, unless the experiment has a value for tuned.KEY."""
    if isinstance(default, list):  # Hydra's --resolve refuses a plain list
        default = ListConfig(default)
    return OmegaConf.select(_root_, f"tuned.{_node_._get_full_key(None)}", default=default)


def unless(given: Any, value: Any) -> Any:
    """${unless:${a},b} is b while a is null, and null once a is set."""
    return value if given is None else None


def share(whole: int, fraction: float) -> int:
    return max(1, round(whole * fraction))


def least(*limits: int | None) -> int:
    return min(filter(None, limits))


def last_layers(layers: str, letter: str, count: int) -> ListConfig:
    """${last_layers:MAMA,A,2} is [1, 3]: the last two layers that have the letter A."""
    return ListConfig([index for index, own in enumerate(layers) if own == letter][-count:])
