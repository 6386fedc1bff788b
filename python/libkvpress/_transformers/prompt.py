"""Where a context and a question lie in a tokenizer's chat template."""

import functools
import os
import re
from dataclasses import dataclass

from transformers import AddedToken, AutoTokenizer, PreTrainedModel, PreTrainedTokenizerBase

from .. import _core
from .._errors import InputError, warn

MARKER = "[[kvpress:question]]"
# A noncharacter that ends a token, and passes through any template. Two of them stand for one that the user wrote.
BREAK = "\ufdd0"
REPLY_TAGS = ("<think>", "</think>", "<tool_call>", "</tool_call>")
TOOL_TAG = re.compile("tool_call>|tool_response>")  # A model may know such tags without its template.


@dataclass(frozen=True)
class Template:
    """The library's `PromptEncoder` would not do: it needs a `Pipeline`, and `tokenizer` may be of any kind."""

    tokenizer: PreTrainedTokenizerBase
    enable_thinking: bool = False
    control_tokens_as_text: bool = True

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

    @functools.cached_property
    def _control_tokens(self) -> dict[int, AddedToken]:
        """The special tokens, tool tags, and the added ones that the template spells, as in the library's own rule."""
        markup = str(self.tokenizer.chat_template) + "".join(self.frame(""))
        added = self.tokenizer.added_tokens_decoder.items()
        return {
            i: own
            for i, own in added
            if own.special or TOOL_TAG.search(own.content) or (len(own.content.strip()) > 1 and own.content in markup)
        }

    def protect(self, text: str, is_reply: bool = False) -> str:
        """For `encode`, which then gives no control token that `text` spells."""
        text = text.replace(BREAK, 2 * BREAK)
        if not self.control_tokens_as_text:
            return text
        controls = {i: own for i, own in self._control_tokens.items() if not (is_reply and own.content in REPLY_TAGS)}
        if spelled := [re.escape(own.content) for own in controls.values() if own.content in text]:
            text = re.sub(f"(?s)(?={'|'.join(spelled)}).", rf"\g<0>{BREAK}", text)
        elusive = {i for i, own in controls.items() if own.normalized or len(own.content) == 1}
        if elusive and (found := elusive.intersection(self.encode(text))):
            raise InputError(f"the text has a form of the control token {controls[min(found)].content!r}")
        return text

    def encode(self, text: str, continues: bool = False) -> list[int]:
        pieces = [""]
        for part in re.split(f"({BREAK}{BREAK}?)", text):
            if part == BREAK:
                pieces.append("")
            else:
                pieces[-1] += BREAK if part == 2 * BREAK else part
        return [token for i, piece in enumerate(pieces) for token in self._encode_piece(piece, continues or i > 0)]

    def encode_continuation(self, text: str) -> list[int]:
        """Without the space that a SentencePiece-style tokenizer puts before a text's start."""
        return self.encode(text, continues=True)

    def _encode_piece(self, text: str, continues: bool) -> list[int]:
        encode = functools.partial(self.tokenizer.encode, add_special_tokens=False)
        # It merges with nothing, and is one token unless it gets that space.
        anchor = encode("\0") if continues else []
        return list(encode("\0" + text)[len(anchor) :] if len(anchor) > 1 else encode(text))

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
