"""kvpress's own decoder: a pipeline compresses documents into a context, and answers questions about it."""

import functools
import os
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager, nullcontext
from typing import Self, TypeVar, Unpack

import torch

from . import _core
from ._compiler import Compiler, PressLike
from ._compressed import Compressed
from ._errors import InputError, warn
from ._options import AnswerOptions, CompressOptions, Path, answer_settings, compress_settings, dtype_name
from ._texts import Documents, checked_text, native_documents

Saved = TypeVar("Saved", _core.Context, _core.Conversation)


def native_context(context: object) -> _core.Context:
    if not isinstance(context, Context):
        raise InputError(f"the context must be a Context, from Pipeline.compress(), but got {type(context).__name__}")
    return context._native


def reopen(load: Callable[[_core.Registry], Saved], press: PressLike) -> Saved:
    """`load` gets a registry that has the Python scorers of `press`."""
    compiler = Compiler()
    compiler.spec_of(press)
    saved = load(compiler.registry)
    for name, marks in compiler.scorer_marks.items():
        if marks not in saved.session.spec():
            warn(f"this {name} ({marks}) is not the one that the cache was saved with: {saved.session.spec()}")
    return saved


class Context(Compressed):
    """Compressed documents, ready for questions. Many threads may ask about one at once."""

    def __init__(self, native: _core.Context) -> None:
        self._native = native

    @property
    def tokens(self) -> int:
        """Of the documents and the template before them."""
        return self._native.tokens()

    def fork(self) -> "Context":
        """A context that shares this one's cache, so that documents can be added to one of them alone."""
        return Context(self._native.fork())

    def save(self, file: Path) -> None:
        """Writes a file that `Pipeline.load_context` and the `kvpress` program open."""
        self._native.save(file)

    def _reading(self) -> AbstractContextManager[list[_core.Session]]:
        return nullcontext([self._native.session])


class Answer(Compressed):
    """An answer, with the cache as it was at its end."""

    text: str
    """Without any stop string."""
    tokens: list[int]
    logprobs: list[float]
    """The model's own for each token, before temperature or truncation."""
    finish_reason: str
    """"stop" for a stop token or string, and else "length"."""

    def __init__(self, native: _core.Answer) -> None:
        self._native = native
        self.text, self.tokens, self.logprobs = native.text, native.tokens, native.logprobs
        self.finish_reason = "stop" if native.stopped else "length"

    def __repr__(self) -> str:
        return f"Answer(text={self.text!r}, finish_reason={self.finish_reason!r})"

    def _reading(self) -> AbstractContextManager[list[_core.Session]]:
        return nullcontext([self._native.session])


class Pipeline:
    """A model with its tokenizer and chat template, from `Pipeline.load`. It is safe to share between threads."""

    def __init__(self, native: _core.Pipeline, dtype: str = "auto", weights: str = "") -> None:
        if not isinstance(native, _core.Pipeline):
            raise InputError("a Pipeline comes from Pipeline.load(model)")
        self._native = native
        self._dtype = dtype
        self._weights = weights
        self._names_control_tokens = False  # If not, a sweep that resumes keeps its own setting.

    @classmethod
    def load(
        cls,
        model: Path,
        *,
        dtype: str | torch.dtype | None = None,
        weights: str | None = None,
        device: str | torch.device | Sequence[str | torch.device] = "auto",
        chat_template: Path | None = None,
        control_tokens_as_text: bool | None = None,
    ) -> Self:
        """Loads a checkpoint's folder, a GGUF file or a Hugging Face name, which is downloaded if need be.

        dtype: by default the checkpoint's.
        weights: "int8" or "int4" quantizes them as they load.
        device: "auto" is a GPU if there is one. The layers are spread over a list of GPUs.
        chat_template: a Jinja file to use in place of the model's own.
        control_tokens_as_text: if False, the likes of <|im_end|> in documents and questions are those tokens.
        """
        devices = [str(own) for own in ([device] if isinstance(device, str | torch.device) else device)]
        prompts = _core.PromptOptions(chat_template or "", control_tokens_as_text in (None, True))
        native = _core.Pipeline(os.fspath(model), dtype_name(dtype), weights or "", devices, prompts)
        pipeline = cls(native, dtype_name(dtype), weights or "")
        pipeline._names_control_tokens = control_tokens_as_text is not None
        return pipeline

    def compress(self, documents: Documents, press: PressLike = None, **options: Unpack[CompressOptions]) -> Context:
        """Puts one or more documents at the start of a user's message, and feeds and compresses them.

        A ratio applies to each document once, and a budget bounds them all together.
        """
        settings = compress_settings(options)
        context = Context(self._native.compress(native_documents(documents), self._bound(press), settings))
        context._give_warnings()
        return context

    def add_documents(self, context: Context, documents: Documents, **options: Unpack[CompressOptions]) -> None:
        """Adds to `context` under its own press. If this raises, the context is unchanged."""
        settings = compress_settings(options, goes_on=True)
        shorter, known = native_context(context), context.warnings()
        context._native = self._native.with_documents(shorter, native_documents(documents), settings)
        context._give_warnings(known)

    def load_context(self, file: Path, press: PressLike = None) -> Context:
        """Opens a saved context. If its press has scorers written in Python, give that `press` again."""
        return Context(reopen(functools.partial(self._native.load_context, file), press))

    def answer(
        self,
        context: Context,
        question: str,
        *,
        on_token: Callable[[int, torch.Tensor], object] | None = None,
        **options: Unpack[AnswerOptions],
    ) -> Answer:
        """Answers from a fork of `context`, so that questions do not affect each other.

        The question follows the documents with nothing in between. `on_token` gets each token as it is chosen, with
        the model's log-probabilities ([vocab]) at that point.
        """
        settings = answer_settings(options)
        question = checked_text(question, "a question")
        answer = Answer(self._native.answer(native_context(context), question, settings, on_token))
        answer._give_warnings(context.warnings())
        return answer

    def context_tokens(self, document: str, enable_thinking: bool = False) -> list[int]:
        """The tokens that `compress` feeds for one document, which the indices of `kept()` refer to."""
        return self._native.context_tokens(checked_text(document, "a document"), enable_thinking)

    def decode(self, tokens: Sequence[int]) -> str:
        """The text of `tokens`, with any special ones."""
        return self._native.decode(tokens)

    def _bound(self, press: PressLike) -> _core.Press:
        return Compiler().compile(press).bound_to(self._native.model())
