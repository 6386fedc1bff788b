"""Where a context and a question lie in a tokenizer's chat template."""

import os
from dataclasses import dataclass

from transformers import AutoTokenizer, PreTrainedModel, PreTrainedTokenizerBase

from .. import _core
from .._errors import InputError, warn

MARKER = "[[kvpress:question]]"


@dataclass(frozen=True)
class Template:
    tokenizer: PreTrainedTokenizerBase
    enable_thinking: bool = False

    def frame(self, context: str) -> tuple[str, str]:
        """The prompt up to the end of `context`, and what follows a question."""
        if self.tokenizer.chat_template is None:
            return (self.tokenizer.bos_token or "") + context, "\n"
        prompt = self.tokenizer.apply_chat_template(
            [{"role": "user", "content": context + MARKER}],
            add_generation_prompt=True,
            tokenize=False,
            enable_thinking=self.enable_thinking,
        )
        opening, marker, closing = str(prompt).rpartition(MARKER)
        if not marker:
            raise InputError("the tokenizer's chat template does not show the user's message as it is")
        return opening, closing

    def encode(self, text: str) -> list[int]:
        return list(self.tokenizer.encode(text, add_special_tokens=False))

    def encode_continuation(self, text: str) -> list[int]:
        """Without the space that a SentencePiece-style tokenizer puts before a text's start."""
        anchor = self.encode("\0")  # It merges with nothing, and is one token unless it gets that space.
        return self.encode("\0" + text)[len(anchor) :] if len(anchor) > 1 else self.encode(text)

    def prompt_info(self, context: list[int]) -> _core.PromptInfo:
        with_letter, closing = self.frame("x")  # A template may trim an empty message's last space.
        opening = self.encode(with_letter[: with_letter.rfind("x")])
        shared = len(os.path.commonprefix([opening, context]))
        info = _core.PromptInfo()
        info.encode = self.encode_continuation
        # Its last token may have merged with the text. A context need not begin with the template at all.
        info.opening_tokens = len(opening) if 0 < shared == len(opening) - 1 else shared
        info.closing = self.encode_continuation(closing)
        return info


def template_of(model: PreTrainedModel) -> Template | None:
    """With the tokenizer that lies beside the model's weights, if there is one."""
    try:
        if model.name_or_path:
            return Template(AutoTokenizer.from_pretrained(model.name_or_path, trust_remote_code=False))
    except (OSError, ValueError):
        pass
    warn("without a `tokenizer`, the press cannot ask the model about the context in words, and may choose worse")
    return None
