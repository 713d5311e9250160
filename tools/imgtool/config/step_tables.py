"""The [steps] table: the project's own scripts and commands, by where in the build they run."""

from typing import Annotated, Self

from pydantic import BeforeValidator, Field, model_validator

from imgtool.config.field_types import PlainImagePath, ProjectPath, Table, Value, Variable, like


class StepTable(Table):
    run: Annotated[Value, like(r"(?s).*\S.*", "a command")] | None = Field(
        default=None, description="A command for bash, or the path of a script in the project."
    )
    script: ProjectPath | None = Field(default=None, description="The path of a script in the project.")
    files: list[ProjectPath] = Field(default=[], description="The project's files, folders or patterns that it reads.")
    env: dict[Variable, Value] = Field(default={}, description="Environment variables for this step alone.")

    @model_validator(mode="after")
    def _one_action(self) -> Self:
        if (self.run is None) == (self.script is None):
            raise ValueError("it needs either `run` or `script`")
        return self


class BuildStepTable(StepTable):
    keep: list[PlainImagePath] = Field(default=[], description="Files or folders that it makes, to copy to the image.")


def _as_table(value: object) -> object:
    return {"run": value} if isinstance(value, str) else value


_StepTable = Annotated[StepTable, BeforeValidator(_as_table, json_schema_input_type=StepTable | str)]
_BuildStepTable = Annotated[BuildStepTable, BeforeValidator(_as_table, json_schema_input_type=BuildStepTable | str)]


class Steps(Table):
    system: list[_StepTable] = Field(default=[], description="These run before any compile, below every package layer.")
    build: list[_BuildStepTable] = Field(default=[], description="These run after `system`, only where compiles do.")
    final: list[_StepTable] = Field(default=[], description="These run last, in the project's folder.")
