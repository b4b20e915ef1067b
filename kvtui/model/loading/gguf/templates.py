"""Chat templates for Ollama's files that have none, since Ollama renders those chats in Go.

Each gives the text that the publisher's template gives for a chat without tools.
"""

from kvtui.model.loading.gguf.header import Header

_SPLIT_SYSTEM = (
    "{% set has_system = messages[0].role in ('system', 'developer') %}"
    "{% set system = messages[0].content if has_system else '' %}{% set turns = messages[1 if has_system else 0:] %}"
)
_GEMMA_ROLE = "{{ 'model' if turn.role == 'assistant' else turn.role }}"
_GEMMA3 = (
    "{{ bos_token }}{% for turn in turns %}<start_of_turn>" + _GEMMA_ROLE + "\n"
    "{{ system ~ '\n\n' if has_system and loop.first }}{{ turn.content | trim }}<end_of_turn>\n{% endfor %}"
    "{% if add_generation_prompt %}<start_of_turn>model\n{% endif %}"
)
_GEMMA4 = (
    "{{ bos_token }}{% if has_system or enable_thinking %}<|turn>system\n"
    "{{ '<|think|>\n' if enable_thinking }}{{ system | trim }}<turn|>\n{% endif %}"
    "{% for turn in turns %}<|turn>" + _GEMMA_ROLE + "\n{{ turn.content | trim }}<turn|>\n{% endfor %}"
    "{% if add_generation_prompt %}<|turn>model\n"
    "{{ '<|channel>thought\n<channel|>' if is_large and not enable_thinking }}{% endif %}"
)
_GPT_OSS = (
    "<|start|>system<|message|>You are ChatGPT, a large language model trained by OpenAI.\nKnowledge cutoff: 2024-06\n"
    "Current date: {{ strftime_now('%Y-%m-%d') }}\n\nReasoning: {{ reasoning_effort | default('medium') }}\n\n"
    "# Valid channels: analysis, commentary, final. Channel must be included for every message.<|end|>"
    "{% if system %}<|start|>developer<|message|># Instructions\n\n{{ system }}\n\n<|end|>{% endif %}"
    "{% for turn in turns %}<|start|>{{ turn.role }}{{ '<|channel|>final' if turn.role == 'assistant' }}"
    "<|message|>{{ turn.content }}<|end|>{% endfor %}{% if add_generation_prompt %}<|start|>assistant{% endif %}"
    "{# It reasons after <|channel|>analysis, and the server knows the family by that. #}"
)
_QWEN35 = (
    "{% for turn in messages %}<|im_start|>{{ turn.role }}\n{{ turn.content | trim }}<|im_end|>\n{% endfor %}"
    "{% if add_generation_prompt %}<|im_start|>assistant\n<think>\n"
    "{{ '\n</think>\n\n' if enable_thinking is false }}{% endif %}"
)
_TEMPLATES = {"gemma3": _GEMMA3, "gemma4": _GEMMA4, "gpt-oss": _GPT_OSS, "qwen35": _QWEN35, "qwen35moe": _QWEN35}


def template_for(header: Header) -> str | None:
    if not (template := _TEMPLATES.get(header.architecture)):
        return None
    is_large = not header.get("embedding_length_per_layer_input")  # Gemma 4's E2B and E4B have these embeddings
    return f"{{% set is_large = {is_large} %}}{_SPLIT_SYSTEM}{template}"
