"""Renders a conversation as the text that a chat model was trained on.

A template comes with a checkpoint, so it runs in Jinja's sandbox. It gets the names that transformers gives it.
"""

from __future__ import annotations

import json
import re
from collections.abc import Mapping, Sequence
from datetime import datetime
from typing import Any, NoReturn

import jinja2
from jinja2.sandbox import ImmutableSandboxedEnvironment

from pipeline.core.errors import InputError

Message = Mapping[str, Any]
_GENERATION_TAG = re.compile(r"(?P<open>{%[-+]?\s*)(?P<end>end)?generation(?=\s*[-+]?%})")  # it only serves training
_MESSAGE_FORM = 'give a text, or a list such as [{"role": "user", "content": "Hello"}].'


class ChatTemplate:
    """Holds a compiled template, and the special tokens that it may name."""

    def __init__(self, source: str, special_tokens: Mapping[str, str]) -> None:
        environment = ImmutableSandboxedEnvironment(
            trim_blocks=True, lstrip_blocks=True, extensions=["jinja2.ext.loopcontrols"]
        )
        environment.filters["tojson"] = _to_json
        names = {"raise_exception": _refuse, "strftime_now": _format_now, "tools": None, "documents": None}
        source = _GENERATION_TAG.sub(lambda tag: tag["open"] + ("endif" if tag["end"] else "if true"), source)
        try:
            self._template = environment.from_string(source, globals={**special_tokens, **names})
        except jinja2.TemplateSyntaxError as error:
            raise InputError(
                f"line {error.lineno} of the chat template is not valid Jinja: {str(error.message).rstrip('.')}.",
                "copy or save the processor's files again.",
            ) from error

    def render(self, messages: Sequence[Message]) -> str:
        """Returns the conversation, followed by whatever opens the assistant's turn."""
        if not messages or not all(isinstance(message, Mapping) and "role" in message for message in messages):
            raise InputError("a conversation is a list of messages, each with a role and content.", _MESSAGE_FORM)
        try:
            return self._template.render(messages=list(messages), add_generation_prompt=True)
        except (jinja2.TemplateError, ArithmeticError, LookupError, RecursionError, TypeError, ValueError) as error:
            raise InputError(
                f"the chat template cannot render this conversation: {str(error).rstrip('.')}.", _MESSAGE_FORM
            ) from error


def _to_json(value: Any, ensure_ascii: bool = False, **options: Any) -> str:
    """Returns plain JSON. Jinja's own filter escapes it for HTML."""
    return json.dumps(value, ensure_ascii=ensure_ascii, **options)


def _refuse(message: str) -> NoReturn:
    raise jinja2.TemplateError(message)


def _format_now(pattern: str) -> str:
    return datetime.now().astimezone().strftime(pattern)
