"""The chat templates that the config may name."""

from pathlib import Path

from lorapipe.core.text import detect_encoding
from lorapipe.errors import UserError, did_you_mean

_FOLDER = Path(__file__).parent / "templates"
NAMES = ("chatml", "llama3", "tulu", "alpaca")
FAMILIES = {
    **dict.fromkeys(("qwen_25", "qwen3", "qwen3_5", "qwen2_vl", "falcon_h1", "nemotron_h"), "<|im_start|>"),
    **dict.fromkeys(("gemma", "gemma3", "gemma3n"), "<start_of_turn>"),
    **dict.fromkeys(("gemma4", "gemma4_unified"), "<|turn>"),
    **dict.fromkeys(("mistral_v1", "mistral_v2v3", "mistral_v3_tekken", "mistral_v7_tekken", "pixtral"), "[INST]"),
    **dict.fromkeys(("cohere", "aya", "command_a", "command_a_rag", "command_a_tool_use"), "<|CHATBOT_TOKEN|>"),
    **dict.fromkeys(("deepseek_v2", "deepseek_v3"), "<\uff5cAssistant\uff5c>"),
    **dict.fromkeys(("exaone", "exaone4"), "[|assistant|]"),
    **dict.fromkeys(("phi_3", "phi_35"), "<|end|>"),
    "phi_4": "<|im_sep|>",
    "llama3_2_vision": "<|start_header_id|>",
    "llama4": "<|header_start|>",
    "jamba": "<|bom|>",
    "llava": "ASSISTANT:",
    "metharme": "<|model|>",
}
"""Axolotl's names for its copies of models' templates, each with a marker that the templates of that family write."""


def template_text(template: str) -> str:
    """From a name, a file, or the text itself."""
    if "{{" in template or "{%" in template:
        return template
    path = _FOLDER / f"{template.lower()}.jinja" if template.lower() in NAMES else Path(template)
    try:
        return path.read_text(encoding=detect_encoding(path.read_bytes()))
    except (OSError, UnicodeDecodeError) as error:
        raise UserError(
            f"chat_template = '{template}' is not one of {', '.join(NAMES)}, a UTF-8 file or a template's text."
            f"{did_you_mean(template, (*NAMES, *FAMILIES))}"
        ) from error
