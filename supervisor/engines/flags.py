"""Reading and changing a server's settings. The last flag wins; flags beat variables, and those beat config files."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Self

ON = ("on", "1", "true", "enabled")
OFF = ("off", "0", "false", "disabled")


@dataclass(frozen=True)
class Flag:
    spellings: tuple[str, ...]
    variables: tuple[str, ...] = ()
    takes_value: bool = True
    negations: tuple[str, ...] = ()

    @property
    def name(self) -> str:
        return self.spellings[0]

    @property
    def config_keys(self) -> tuple[str, ...]:
        """How a config file sets it."""
        return (*(spelling.lstrip("-") for spelling in self.spellings), *self.variables)

    @property
    def negating_config_keys(self) -> tuple[str, ...]:
        return tuple(negation.lstrip("-") for negation in self.negations)


def flag(spellings: str, variables: str = "", *, takes_value: bool = True) -> Flag:
    return Flag(tuple(spellings.split()), tuple(variables.split()), takes_value)


def switch(spellings: str, variables: str = "", *, off: str) -> Flag:
    """A flag with no value, which other spellings turn off again."""
    return Flag(tuple(spellings.split()), tuple(variables.split()), takes_value=False, negations=tuple(off.split()))


@dataclass(frozen=True)
class Flags:
    args: Sequence[str]
    env: Mapping[str, str] = field(default_factory=dict, repr=False)
    configured: Mapping[str, str] = field(default_factory=dict, repr=False)
    """The entries of the server's own config files. We can override these, but not remove them."""

    def values(self, flag: Flag) -> list[str]:
        return self.in_args(flag) or self.in_env(flag) or self.in_config(flag)

    def values_everywhere(self, flag: Flag) -> list[str]:
        """For a flag whose values add up, wherever they are given."""
        return self.in_args(flag) + self.in_env(flag) + self.in_config(flag)

    def in_args(self, flag: Flag) -> list[str]:
        if flag.takes_value:
            return [" ".join(self.args[at + 1 : at + 2]) for at in self.positions(flag)]
        return ["off" if _spelling(self.args[at]) in flag.negations else "on" for at in self.positions(flag)]

    def in_env(self, flag: Flag) -> list[str]:
        return [self.env[name] for name in flag.variables if name in self.env]

    def in_config(self, flag: Flag) -> list[str]:
        given = [self.configured[key] for key in flag.config_keys if key in self.configured]
        negated = [self.configured[key] for key in flag.negating_config_keys if key in self.configured]
        return given + ["on" if value in OFF else "off" for value in negated]

    def value(self, flag: Flag) -> str | None:
        return next(reversed(self.values(flag)), None)

    def number(self, flag: Flag) -> int | None:
        """The value as an integer; the first, if there is one for each GPU."""
        try:
            return int((self.value(flag) or "").split(",")[0])
        except ValueError:
            return None

    def items(self, flag: Flag) -> list[str]:
        """All items of a repeatable flag that takes a comma-separated list."""
        return [item.strip() for value in self.values_everywhere(flag) for item in value.split(",") if item.strip()]

    def has(self, flag: Flag) -> bool:
        value = self.value(flag)
        return value is not None and (flag.takes_value or value in ON)

    def without(self, *flags: Flag) -> Self:
        dropped = {at + offset for flag in flags for at in self.positions(flag) for offset in (0, flag.takes_value)}
        variables = {name for flag in flags for name in flag.variables}
        return replace(
            self,
            args=[word for at, word in enumerate(self.args) if at not in dropped],
            env={name: value for name, value in self.env.items() if name not in variables},
        )

    def plus(self, *args: str) -> Self:
        return replace(self, args=[*self.args, *args])

    def setting(self, flag: Flag, value: object) -> Self:
        return self.without(flag).plus(flag.name, str(value))

    def positions(self, flag: Flag) -> Iterator[int]:
        return (at for at, word in enumerate(self.args) if _spelling(word) in flag.spellings + flag.negations)


def _spelling(word: str) -> str:
    return word.replace("_", "-")
