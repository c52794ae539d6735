"""A space as a config writes it, for an env that declares none."""

from typing import Annotated, Literal

from pydantic import BeforeValidator, Field, model_validator

from simd.config.types import Count, Section, listed


class SpaceConfig(Section):
    n: Count | None = None
    """A Discrete."""
    shape: Annotated[list[Count], BeforeValidator(listed)] | None = None
    """A Box. A bound that is left out is as wide as the dtype allows."""
    low: float | list[float] | None = None
    high: float | list[float] | None = None
    dtype: Literal["float32", "float64", "uint8", "int32", "int64", "bool"] = "float32"
    spaces: Annotated[dict[str, "SpaceConfig"], Field(min_length=1)] | None = None
    """A Dict."""
    encoded: str | None = None
    """Any of Gymnasium's, as a base64 Value. The client writes this for a Space in a table."""

    @model_validator(mode="after")
    def _is_one_space(self) -> "SpaceConfig":
        if sum(value is not None for value in (self.n, self.shape, self.spaces, self.encoded)) != 1:
            raise ValueError("give one of `shape` (with `low`, `high` and `dtype`), `n` and `spaces`")
        for name, bound in (("low", self.low), ("high", self.high)):
            if isinstance(bound, list) and [len(bound)] != (self.shape or [])[-1:]:
                raise ValueError(f"`{name}` has {len(bound)} numbers, and `shape` is {self.shape}")
        return self
