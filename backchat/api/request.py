"""A text generation request, validated the same way from Python, the command line and batch files."""

from collections.abc import Mapping, Sequence
from typing import Annotated, Any, Literal, Self, TypedDict

from pydantic import BaseModel, BeforeValidator, ConfigDict, Field, ValidationError, model_validator

from backchat.config.settings import LlmSettings, Seed, Settings
from backchat.errors import InputError, suggest
from backchat.pipeline.chat import Message, TextOrChat

SAMPLING = {"seed", "temperature", "top_p", "top_k", "repetition_penalty", "max_tokens"}


class GenerateKwargs(TypedDict, total=False):
    """Keyword options for generation. One that is omitted, or None, comes from the `llm` settings."""

    system: str | None
    raw: bool
    stop: str | Sequence[str]
    seed: int | None
    temperature: float | None
    top_p: float | None
    top_k: int | None
    repetition_penalty: float | None
    max_tokens: int | None


class _Validated(BaseModel):
    model_config = ConfigDict(frozen=True, extra="forbid", allow_inf_nan=False, coerce_numbers_to_str=True)


class _Turn(_Validated):
    role: Literal["system", "user", "assistant"]
    content: str


class GenerationRequest(_Validated):
    prompt: str | None = None
    messages: tuple[_Turn, ...] = ()
    system: str | None = None
    raw: bool = False
    stop: Annotated[
        tuple[Annotated[str, Field(min_length=1)], ...],
        BeforeValidator(lambda value: [value] if isinstance(value, str) else value),
    ] = ()
    seed: Seed | None = None
    temperature: float | None = Field(default=None, ge=0)
    top_p: float | None = Field(default=None, gt=0, le=1)
    top_k: int | None = Field(default=None, ge=0, lt=2**31)
    repetition_penalty: float | None = Field(default=None, gt=0)
    max_tokens: int | None = Field(default=None, ge=1)

    @model_validator(mode="after")
    def _has_one_prompt(self) -> Self:
        if self.prompt is not None and self.messages:
            raise ValueError("give a prompt or messages, not both")
        said = [self.prompt or "", *(turn.content for turn in self.messages if turn.role != "system")]
        if not any(text if self.raw else text.strip() for text in said):
            raise ValueError("the prompt is missing or empty")
        if self.raw and (self.messages or self.system):
            raise ValueError("a raw prompt is text alone, with no system prompt or messages")
        return self

    @classmethod
    def checked(cls, fields: Mapping[str, Any]) -> Self:
        try:
            return cls.model_validate({key: value for key, value in fields.items() if value is not None})
        except ValidationError as error:
            problem = min(error.errors(), key=lambda problem: problem["type"] != "extra_forbidden")
            key, reason = ".".join(map(str, problem["loc"])), problem["msg"].removeprefix("Value error, ")
            if problem["type"] == "extra_forbidden":
                raise InputError(f"unknown key {key!r}.{suggest(key.lower(), cls.model_fields)}") from None
            raise InputError(f"wrong {key}: {reason}" if key else reason) from None

    def to_prompt(self, settings: Settings) -> TextOrChat:
        """Build the LLM's prompt.

        `agent.instructions` is used only if it was set explicitly, since its default is for a voice
        assistant.
        """
        if self.raw:
            return self.prompt or ""
        turns = [Message(t.role, t.content) for t in self.messages] or [Message("user", self.prompt or "")]
        if turns[0].role == "system":
            return turns
        inherited = settings.agent.instructions if "instructions" in settings.agent.model_fields_set else ""
        return [Message("system", inherited if self.system is None else self.system), *turns]

    def sampling(self, settings: LlmSettings) -> LlmSettings:
        return settings.model_copy(update=self.model_dump(include=SAMPLING, exclude_none=True))
