"""The settings of --rollout-url."""

from dataclasses import dataclass, field, fields

from instep.config.checks import above_zero, at_least
from instep.endpoint import Endpoint
from instep.errors import InputError
from instep.text import flag
from instep.training.config import FREE

_OF_ONE_START = {**FREE, "inherited": False}
"""A branch never sends prompts or a key to an address that only a run's folder names."""
_DEFAULT_CAP = 2.0


@dataclass(frozen=True, kw_only=True)
class RemoteConfig:
    """Sampling in a server (vLLM, or `instep serve --accept-weights`).

    The line above is these settings' heading in the help.
    """

    rollout_url: str | None = field(default=None, metadata=_OF_ONE_START)
    """Sample in the server at this address, as in http://127.0.0.1:8000. Any API key goes in INSTEP_API_KEY."""
    rollout_folder: str | None = field(default=None, metadata=_OF_ONE_START)
    """Where weights are written for the server, which must see it under the same path. By default --out."""
    rollout_merged: bool = field(default=False, metadata=_OF_ONE_START)
    """Under LoRA, give the server the whole merged model instead of the adapter."""
    rollout_concurrency: int = field(default=256, metadata=_OF_ONE_START)
    """The most replies that the server is asked for at a time, over all processes."""
    rollout_wait: float = field(default=600.0, metadata=_OF_ONE_START)
    """Seconds to wait for a server that does not answer. The run then saves, and ends with status 75."""
    rollout_tolerance: float = field(default=0.1, metadata=_OF_ONE_START)
    """Stop if the server's log-probabilities are further than this from the trainer's, in nats a token."""
    importance_cap: float | None = None
    """Weigh each token's loss by its probability in the trainer over that in the sampler, up to this. By default 2 with
    --rollout-url, and otherwise there are no such weights."""

    def __post_init__(self) -> None:
        at_least(self, 1, "rollout_concurrency", "importance_cap")
        at_least(self, 0, "rollout_wait")
        above_zero(self, "rollout_tolerance")
        if self.rollout_url is None:
            for setting in fields(RemoteConfig):
                if setting.name.startswith("rollout_") and getattr(self, setting.name) != setting.default:
                    raise InputError(f"{flag(setting.name)} is for sampling in a server. Add --rollout-url.")
            return
        Endpoint(self.rollout_url, "--rollout-url")
        if self.rollout_folder is not None:
            object.__setattr__(self, "rollout_folder", str(self.rollout_folder))
        if self.importance_cap is None:  # recorded, so that a resume can't gain or lose the server unnoticed
            object.__setattr__(self, "importance_cap", _DEFAULT_CAP)
