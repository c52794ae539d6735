"""Whose instances they are. A client says so itself, so this informs operators and proves nothing."""

import hashlib
from typing import Annotated

from pydantic import AfterValidator, BaseModel, Field

from simd.host.logs import one_line

_Name = Annotated[str, Field(max_length=200), AfterValidator(one_line)]


class _Program(BaseModel, frozen=True):
    user: _Name | None = None
    host: _Name | None = None
    program: _Name | None = None
    pid: Annotated[int, Field(ge=0, lt=2**32)] | None = None


class TrainerReport(_Program, frozen=True):
    run: _Name = Field("", description="Any text that tells apart programs which agree in all else, as in containers.")


class Trainer(_Program, frozen=True):
    id: str = Field(description="The same on every daemon. `operator` for instances that were spawned to stay.")


class Evaluation(BaseModel, frozen=True):
    done: Annotated[int, Field(ge=0, lt=2**53)]
    planned: Annotated[int, Field(ge=0, lt=2**53, description="Episodes, of all its tasks.")]
    rate: Annotated[float, Field(ge=0, le=1, description="Of success, so far.")] | None = None
    task: _Name | None = Field(None, description="What this instance plays.")


OPERATOR = Trainer(id="operator")


def identify(report: TrainerReport | None, lease: str | None, peer: str | None) -> Trainer:
    """`lease` is what the requests of one client have in common, if its instances end with it."""
    if report:
        return Trainer(id=_digest(report.model_dump_json()), **report.model_dump(exclude={"run"}))
    # Not by address alone: ending the group would then end other people's runs.
    return OPERATOR if lease is None else Trainer(id=_digest(lease), host=peer)


def _digest(text: str) -> str:
    return hashlib.sha256(text.encode()).hexdigest()[:8]
