"""The parameters of the routes. Any other is refused: ignoring one could change a reply without a word."""

import json
from typing import Annotated, Any, ClassVar, Literal, Self

from pydantic import BaseModel, ConfigDict, Field, ValidationError

from instep.data.schema.records import quoted
from instep.text import suggestion
from instep.workflows.serve.errors import ApiError

_BOOKKEEPING = {"user", "metadata", "store", "service_tier", "safety_identifier", "prompt_cache_key"}
"""They say nothing to a model."""
_NEUTRAL: dict[str, Any] = {
    "frequency_penalty": 0,
    "presence_penalty": 0,
    "min_p": 0,
    "logit_bias": {},
    "best_of": 1,
    "suffix": "",
    "parallel_tool_calls": True,
    "response_format": {"type": "text"},
    "modalities": ["text"],
}
"""What is not implemented, each with the value at which it changes nothing. Many clients always send these."""

_Alternatives = Annotated[int, Field(ge=0, le=20)]
_Stop = Annotated[str, Field(max_length=256)]


class Strict(BaseModel):
    model_config = ConfigDict(strict=True, extra="forbid", frozen=True, allow_inf_nan=False)


class StreamOptions(Strict):
    include_usage: bool = False


class Body(Strict):
    """The body of a request."""

    plural: ClassVar[str]

    @classmethod
    def read(cls, body: bytes) -> Self:
        try:
            given = json.loads(body)
        except (ValueError, RecursionError) as error:
            raise ApiError(f"The request's body is not valid JSON: {error}.") from None
        if not isinstance(given, dict):
            raise ApiError("The request's body must be a JSON object.")
        given = {name: value for name, value in given.items() if value is not None and name not in _BOOKKEEPING}
        for name, neutral in _NEUTRAL.items():
            if given.pop(name, neutral) != neutral:
                problem = f"This server does not implement {name}. Leave it out, or pass {json.dumps(neutral)}."
                raise ApiError(problem, param=name, code="unsupported_value")
        if unknown := [name for name in given if name not in cls.model_fields]:
            problem = f"{cls.plural} have no parameter {quoted(unknown[0])} on this server."
            hint = suggestion(unknown[0][:100], cls.model_fields)
            raise ApiError(problem + hint, param=unknown[0][:100], code="unknown_parameter")
        try:
            return cls.model_validate(given)
        except ValidationError as error:
            first = error.errors()[0]
            raise ApiError(f"Invalid {first['loc'][0]}: {first['msg']}.", param=str(first["loc"][0])) from None


class Parameters(Body):
    """What both routes that sample take. Those that OpenAI's API lacks have vLLM's names."""

    model: str | None = None
    n: int = Field(1, ge=1)
    temperature: float = Field(1.0, ge=0, le=100)
    top_p: float = Field(1.0, gt=0, le=1)
    top_k: int = Field(0, ge=-1)
    repetition_penalty: float = Field(1.0, ge=0.01, le=100)
    seed: int | None = None
    stop: _Stop | Annotated[list[_Stop], Field(max_length=64)] = []
    stop_token_ids: list[int] = Field([], max_length=64)
    ignore_eos: bool = False
    stream: bool = False
    stream_options: StreamOptions = StreamOptions()
    return_token_ids: bool = False

    @property
    def stop_strings(self) -> list[str]:
        return [self.stop] if isinstance(self.stop, str) else self.stop

    @property
    def replies(self) -> int:
        return self.n


class ChatParameters(Parameters):
    plural = "Chat completions"

    messages: list[dict[str, Any]] = Field(min_length=1)
    tools: list[dict[str, Any]] = []
    tool_choice: Literal["auto", "none"] = "auto"
    max_tokens: int | None = Field(None, ge=1)
    max_completion_tokens: int | None = Field(None, ge=1)
    logprobs: bool = False
    top_logprobs: _Alternatives = 0
    reasoning_effort: str | None = None
    chat_template_kwargs: dict[str, Any] = {}


class CompletionParameters(Parameters):
    plural = "Completions"

    prompt: str | list[int] | list[str] | list[list[int]]
    max_tokens: int = Field(16, ge=0)
    logprobs: _Alternatives | None = None
    echo: bool = False
    add_special_tokens: bool = True
    return_weight_versions: bool = False

    @property
    def prompts(self) -> list[Any]:
        """Each is text, or token ids."""
        is_one = isinstance(self.prompt, str) or not self.prompt or isinstance(self.prompt[0], int)
        return [self.prompt] if is_one else list(self.prompt)

    @property
    def replies(self) -> int:
        return self.n * len(self.prompts)
