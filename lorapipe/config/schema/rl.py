"""The `[rl]` table. Its keys are those that the registered objectives declare."""

from functools import cache
from typing import Annotated, Any, Literal, Self

from pydantic import ConfigDict, Field, GetJsonSchemaHandler, ModelWrapValidatorHandler, create_model, model_validator

from lorapipe.config.schema.table import Table
from lorapipe.core.key_marks import OnResume
from lorapipe.objectives import OBJECTIVES, Objective


class Rl(Table):
    model_config = ConfigDict(extra="allow")

    method: Annotated[str, OnResume.FIXED]

    @property
    def objective(self) -> Objective:
        kind = OBJECTIVES[self.method]
        return kind(**{name: value for name, value in self if name in kind.model_fields})

    def __getattr__(self, name: str) -> Any:
        """Another objective's key has its default, unless it was set."""
        for kind in OBJECTIVES.values():
            if name in kind.model_fields and name not in (self.model_extra or ()):
                return kind.model_fields[name].default
        return super().__getattr__(name)  # type: ignore[misc]

    @model_validator(mode="wrap")
    @classmethod
    def _check_keys(cls, values: Any, handler: ModelWrapValidatorHandler[Self]) -> Self:
        if not isinstance(values, dict):
            return handler(values)
        chosen = OBJECTIVES.get(str(values.get("method")))
        checked = _table_of(tuple(OBJECTIVES.values()), chosen).model_validate(values)
        kept = checked.model_fields_set | set(chosen.model_fields if chosen else ())
        rl = cls.model_construct(checked.model_fields_set, **{name: value for name, value in checked if name in kept})
        _ = rl.objective  # Runs any validators of the objective's own.
        return rl

    @classmethod
    def __get_pydantic_json_schema__(cls, _: Any, handler: GetJsonSchemaHandler, /) -> dict[str, Any]:
        return handler(_table_of(tuple(OBJECTIVES.values()), None).__pydantic_core_schema__)


def policy_of_rl_key(name: str) -> OnResume:
    """Unless its annotation says otherwise, an objective's key changes the eval loss and the steps to come."""
    keys = (kind.model_fields[name] for kind in OBJECTIVES.values() if name in kind.model_fields)
    return next((mark for key in keys for mark in key.metadata if isinstance(mark, OnResume)), OnResume.OBJECTIVE)


@cache
def _table_of(objectives: tuple[type[Objective], ...], chosen: type[Objective] | None) -> type[Table]:
    """Has every objective's keys, and requires only those that the chosen one requires."""
    methods: Any = Literal[tuple(kind.method for kind in objectives)]
    keys: dict[str, Any] = {"method": (methods, Field(description="The objective. `plugins` can add others."))}
    for kind in (*objectives, chosen) if chosen else objectives:
        for name, key in kind.model_fields.items():
            is_waived = key.is_required() and kind is not chosen
            keys[name] = (key.annotation, Field(None, description=key.description) if is_waived else key)
    return create_model("Rl", __base__=Table, **keys)
