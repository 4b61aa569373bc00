"""The aliases that public data sets use for fields, message keys and roles, as `plain_name` spells them."""

import re
from functools import lru_cache

from instep.data.schema.limits import MAX_COLUMNS

CACHED_NAMES = 2 * MAX_COLUMNS
"""Rows go through their names in turn, so a cache that is too small for one row never has the next name."""


def _by_alias(**aliases: str) -> dict[str, str]:
    return {alias: name for name, words in aliases.items() for alias in (name, *words.split())}


FIELDS = _by_alias(
    messages="conversations conversation chat turns contents",
    system="system_prompt system_message system_instruction",
    history="",
    prompt="prompts instruction instructions question questions query problem user human input_text",
    context="input inputs passage body",
    completion="completions response responses output outputs answer answers reply target targets solution "
    "assistant output_text target_text",
    text="",
    input_ids="token_ids",
    chosen="chosen_response response_chosen chosen_answer chosen_completion chosen_messages preferred "
    "preferred_output accepted response_j",
    rejected="rejected_response response_rejected rejected_answer rejected_completion rejected_messages "
    "dispreferred non_preferred non_preferred_output response_k",
    tools="functions",
    template_args="chat_template_kwargs",
    enable_thinking="",
)

ANSWER_COLUMNS = (
    *("final_answer", "ground_truth", "expected_answer", "answer", "answers", "target"),
    *(name for name, field in FIELDS.items() if field == "completion"),
)
"""Where a checked reward finds a row's answer. The first that a row has counts."""

MESSAGE_KEYS = _by_alias(
    role="from speaker author",
    content="value text parts",
    reasoning="reasoning_content thinking",
    weight="loss_weight loss_scale loss loss_mask step_loss_mask sample_weight train training trainable",
    masked="",
    train_detail="train_details training_detail",
    tool_calls="function_call function_calls tool_call",
    tool_responses="tool_results",
    tool_call_id="",
    name="",
)

ROLES = _by_alias(
    system="developer",
    user="human prompter",
    assistant="gpt chatgpt bing bard model bot ai",
    tool="function observation ipython tool_response function_response tool_result function_result",
    tool_call="function_call tool_calls",
)


def spellings(name: str) -> tuple[str, ...]:
    """All the aliases of one of MESSAGE_KEYS."""
    return tuple(alias for alias, meant in MESSAGE_KEYS.items() if meant == name)


@lru_cache(maxsize=CACHED_NAMES)
def plain_name(name: object) -> str:
    """Forget case and spacing: "System Prompt", "systemPrompt" and "system-prompt" are all system_prompt."""
    text = str(name).replace("\ufeff", "").strip()
    if text.lower() in FIELDS or text.lower() in MESSAGE_KEYS or text.lower() in ROLES:
        return text.lower()
    return re.sub(r"[\s_-]+|(?<=[a-z])(?=[A-Z])", "_", text).lower()
