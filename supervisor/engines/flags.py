"""Reading and changing a server's arguments: of a repeated flag the last wins, and it beats the environment."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Self

OFF = ("off", "0", "false", "disabled")


@dataclass(frozen=True)
class Flag:
    spellings: tuple[str, ...]
    variable: str | None = None
    takes_value: bool = True

    @property
    def name(self) -> str:
        return self.spellings[0]


def flag(spellings: str, variable: str | None = None, *, takes_value: bool = True) -> Flag:
    return Flag(tuple(spellings.split()), variable, takes_value)


@dataclass(frozen=True)
class Flags:
    args: Sequence[str]
    env: Mapping[str, str] = field(default_factory=dict, repr=False)

    def values(self, flag: Flag) -> list[str]:
        given = [" ".join(self.args[at + 1 : at + 2]) if flag.takes_value else "on" for at in self._positions(flag)]
        return given or ([self.env[flag.variable]] if flag.variable and flag.variable in self.env else [])

    def value(self, flag: Flag) -> str | None:
        return next(reversed(self.values(flag)), None)

    def number(self, flag: Flag) -> int | None:
        """Of a list with one value for each card, the first."""
        try:
            return int((self.value(flag) or "").split(",")[0])
        except ValueError:
            return None

    def has(self, flag: Flag) -> bool:
        value = self.value(flag)
        return value is not None and (flag.takes_value or value not in OFF)

    def without(self, *flags: Flag) -> Self:
        dropped = {at + offset for flag in flags for at in self._positions(flag) for offset in (0, flag.takes_value)}
        variables = {flag.variable for flag in flags}
        return type(self)(
            [word for at, word in enumerate(self.args) if at not in dropped],
            {name: value for name, value in self.env.items() if name not in variables},
        )

    def plus(self, *args: str) -> Self:
        return type(self)([*self.args, *args], self.env)

    def setting(self, flag: Flag, value: object) -> Self:
        return self.without(flag).plus(flag.name, str(value))

    def _positions(self, flag: Flag) -> Iterator[int]:
        return (at for at, word in enumerate(self.args) if word.replace("_", "-") in flag.spellings)
