"""Small chat templates with the behaviours of stock ones. None marks what the assistant generates."""

# A start token, trimmed content, today's date, one tool call a turn, and no text beside a call.
LLAMA = """{{ bos_token }}<|head|>system<|/head|>

Date: {{ strftime_now('%d %b %Y') }}{% if tools %} Tools: {{ tools | tojson }}{% endif %}<|eot|>
{%- for m in messages %}<|head|>{{ m.role }}<|/head|>

{% if 'tool_calls' in m %}
{% if m.tool_calls | length > 1 %}{{ raise_exception('One call at a time') }}{% endif %}
{{ m.tool_calls[0].function | tojson }}<|eot|>{% else %}{{ m.content | trim }}<|eot|>{% endif %}
{% endfor %}
{% if add_generation_prompt %}<|head|>assistant<|/head|>{{ '\\n\\n' }}{% endif %}"""

# A default system turn, a newline after the end token, and tool results inside a user turn.
QWEN_2 = """{% if messages[0].role != 'system' %}<|im_start|>system
Be helpful.<|im_end|>
{% endif %}
{% if tools %}<|im_start|>tools
{{ tools | tojson }}<|im_end|>
{% endif %}
{% for m in messages %}
<|im_start|>{{ 'user' if m.role == 'tool' else m.role }}
{{ '<result>' + m.content + '</result>' if m.role == 'tool' else m.content }}
{%- for call in m.tool_calls %}<tool_call>{{ call.function | tojson }}</tool_call>{% endfor %}<|im_end|>
{% endfor %}
{% if add_generation_prompt %}<|im_start|>assistant
{% endif %}"""

# Reasoning only in the last turn, where an empty block stands in for none, and a switch for thinking.
QWEN_3 = """{% for m in messages %}
<|im_start|>{{ m.role }}
{% if m.role == 'assistant' and loop.last %}<think>{{ m.reasoning_content or '' }}</think>
{% endif %}
{{ m.content }}<|im_end|>
{% endfor %}
{% if add_generation_prompt %}<|im_start|>assistant
{% if enable_thinking is false %}<think></think>
{% endif %}{% endif %}"""

# No system role, strict turns, another name for the assistant, and an end token that is not eos_token.
GEMMA = """{{ bos_token }}{% for m in messages %}
{% if m.role == 'system' %}{{ raise_exception('No system role') }}{% endif %}
{% if (m.role == 'user') != (loop.index0 % 2 == 0) %}{{ raise_exception('Roles must alternate') }}{% endif %}
<start_of_turn>{{ 'model' if m.role == 'assistant' else m.role }}
{{ m.content | trim }}<end_of_turn>
{% endfor %}
{% if add_generation_prompt %}<start_of_turn>model
{% endif %}"""

# No generation prompt, a space before the reply, and the system prompt only in a user turn that comes last.
MISTRAL = """{{ bos_token }}{% for m in messages if m.role != 'system' %}
{% if m.role == 'user' %}[INST]
{%- if loop.last and messages[0].role == 'system' %}{{ messages[0].content + '\\n\\n' }}{% endif %}
{{ m.content }}[/INST]
{%- elif m.role == 'tool' %}[RESULT]{{ m.tool_call_id }} {{ m.content }}
{%- elif m.tool_calls %}{% for call in m.tool_calls %}
{% if call.id | length != 9 %}{{ raise_exception('Ids have nine characters') }}{% endif %}
[CALL]{{ call.id }} {{ call.function | tojson }}{% endfor %}{{ eos_token }}
{%- else %} {{ m.content | trim }}{{ eos_token }}{% endif %}
{% endfor %}"""

# eos_token follows the whole text, and role markers swallow the white space after them.
PHI = """{% for m in messages %}<|{{ m.role }}|>
{{ m.content }}<|end|>
{% endfor %}
{% if add_generation_prompt %}<|assistant|>
{% else %}{{ eos_token }}{% endif %}"""

# Nothing ends a reply but the marker of the next turn.
GLM = """{% for m in messages %}<|{{ m.role }}|>:{{ m.content }}{% endfor %}
{% if add_generation_prompt %}<|assistant|>:{% endif %}"""

# The prompt ends in a space, which joins the reply's first word in one token. Arguments must come as text.
SPACED = """{% for m in messages %}{{ m.role }}: {{ m.content }}
{%- for call in m.tool_calls %}{{ call.function.name + ' ' + call.function.arguments }}{% endfor %}
{{ eos_token if m.role == 'assistant' }}
{% endfor %}
{% if add_generation_prompt %}assistant: {% endif %}"""

# The prompt opens the reasoning, and finished turns are written without any.
DISTILLED = """{% for m in messages %}<|{{ m.role }}|>:{{ m.content.split('</think>')[-1] }}
{{- eos_token if m.role == 'assistant' }}{% endfor %}
{% if add_generation_prompt %}<|assistant|>:<think>{{ '\\n' }}{% endif %}"""
