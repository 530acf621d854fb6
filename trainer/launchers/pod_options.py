"""What a manifest's containers get besides the job: variables, credentials and places to run."""

import dataclasses
import re
from collections.abc import Collection, Mapping, Sequence

from trainer.errors import ConfigError, suggestion

_LABEL = r"[a-z0-9]([a-z0-9-]*[a-z0-9])?"
OBJECT_NAME = rf"(?=.{{1,253}}$){_LABEL}(\.{_LABEL})*"
_WORD = r"[A-Za-z0-9]([A-Za-z0-9._-]{0,61}[A-Za-z0-9])?"
_KEY = rf"({_LABEL}(\.{_LABEL})*/)?{_WORD}"


@dataclasses.dataclass(frozen=True, kw_only=True)
class PodOptions:
    """The flags of these names. `node_selector` and `toleration` are by role."""

    env: Mapping[str, str] = dataclasses.field(default_factory=dict)
    secret: Sequence[str] = ()
    service_account: str | None = None
    pull_secret: Sequence[str] = ()
    node_selector: Mapping[str, Mapping[str, str]] = dataclasses.field(default_factory=dict)
    toleration: Mapping[str, Sequence[str]] = dataclasses.field(default_factory=dict)

    def __post_init__(self) -> None:
        accounts = [] if self.service_account is None else [self.service_account]
        named = {
            "secret": self.secret,
            "pull_secret": self.pull_secret,
            "service_account": accounts,
        }
        for flag, names in named.items():
            for name in (name for name in names if not re.fullmatch(OBJECT_NAME, name)):
                raise ConfigError(
                    f"--{flag} is {name!r}. Give the name of an object on Kubernetes: lower-case "
                    "letters, digits, hyphens and dots."
                )

    def check_roles(self, roles: Collection[str]) -> None:
        for flag, by_role in (
            ("node_selector", self.node_selector),
            ("toleration", self.toleration),
        ):
            for role in by_role.keys() - roles:
                raise ConfigError(
                    f"--{flag} names {role!r}, but the job has only {', '.join(roles)}. Start it "
                    "with one of those." + suggestion(role, roles)
                )

    def refuse_kubernetes_only(self, platform: str) -> None:
        for field in dataclasses.fields(self):
            if field.name != "env" and getattr(self, field.name):
                raise ConfigError(
                    f"--{field.name} is for Kubernetes, and {platform} has nothing like it. Drop "
                    "the flag. --env gives the tasks a variable."
                )


def parse_env(texts: Sequence[str]) -> dict[str, str]:
    variables = {}
    for text in texts:
        name, has_value, value = text.partition("=")
        # The text is not shown, since it may be a secret.
        if not (has_value and re.fullmatch(r"[A-Za-z_][A-Za-z0-9_]*", name)):
            raise ConfigError("Write each --env as NAME=VALUE, with letters, digits and _ in NAME.")
        variables[name] = value
    return variables


def parse_node_selectors(texts: Sequence[str]) -> dict[str, dict[str, str]]:
    selectors: dict[str, dict[str, str]] = {}
    for text in texts:
        match = re.fullmatch(rf"(?P<role>\w+):(?P<key>{_KEY})=(?P<value>({_WORD})?)", text)
        if not match:
            raise ConfigError(
                f"--node_selector is {text!r}. Give a role and a label, like worker:pool=spot."
            )
        selectors.setdefault(match["role"], {})[match["key"]] = match["value"]
    return selectors


def parse_tolerations(texts: Sequence[str]) -> dict[str, list[str]]:
    tolerations: dict[str, list[str]] = {}
    for text in texts:
        match = re.fullmatch(rf"(?P<role>\w+):(?P<key>{_KEY})", text)
        if not match:
            raise ConfigError(
                f"--toleration is {text!r}. Give a role and a taint's key, like worker:spot."
            )
        tolerations.setdefault(match["role"], []).append(match["key"])
    return tolerations
