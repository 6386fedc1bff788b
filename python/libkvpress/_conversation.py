"""A chat on kvpress's own decoder."""

import functools
import threading
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Self, Unpack

from . import _core
from ._compiler import PressLike
from ._compressed import Compressed
from ._errors import InputError
from ._options import AnswerOptions, CompressOptions, Path, answer_settings, compress_settings
from ._pipeline import Answer, Context, Pipeline, native_context, reopen
from ._texts import Documents, checked_text, native_documents, native_message


class Conversation(Compressed):
    """A chat whose history is compressed as it grows. Each turn feeds only what is new.

    A ratio applies to each message and document once, and a budget bounds them all together. A call that raises
    changes nothing. Calls from several threads take turns.
    """

    def __init__(
        self,
        pipeline: Pipeline,
        press: PressLike = None,
        messages: Sequence[Mapping[str, str]] = (),
        **options: Unpack[CompressOptions],
    ) -> None:
        """`messages` may hold a system message and earlier turns."""
        settings, bound = compress_settings(options), pipeline._bound(press)
        self._start(_core.Conversation(pipeline._native, bound, settings, list(map(native_message, messages))))

    @classmethod
    def from_context(cls, pipeline: Pipeline, context: Context, **options: Unpack[CompressOptions]) -> Self:
        """The first message goes on from the documents of `context`, under its press. The context stays as it is."""
        settings = compress_settings(options, goes_on=True)
        return cls.__new__(cls)._start(
            _core.Conversation.from_context(pipeline._native, native_context(context), settings)
        )

    @classmethod
    def load(cls, pipeline: Pipeline, file: Path, press: PressLike = None, **options: Unpack[CompressOptions]) -> Self:
        """Resumes a saved chat, or starts from a saved context. `press` is as for `Pipeline.load_context`."""
        settings = compress_settings(options, goes_on=True)
        return cls.__new__(cls)._start(
            reopen(functools.partial(_core.Conversation.load, pipeline._native, file, settings), press)
        )

    @property
    def messages(self) -> list[dict[str, str]]:
        """So far, without the text of documents."""
        with self._lock:
            return [{"role": role, "content": content} for role, content in self._native.messages()]

    def say(self, text: str, **options: Unpack[AnswerOptions]) -> Answer:
        """Adds a user's message and the reply to it."""
        settings = answer_settings(options)
        with self._changing():
            known = self.warnings()
            answer = Answer(self._native.say(checked_text(text, "a message"), settings))
            answer._give_warnings(known)
            self._give_warnings(known + answer.warnings())
        return answer

    def add_documents(self, documents: Documents) -> None:
        """Puts documents at the start of the user's next message."""
        with self._changing():
            known = self.warnings()
            self._native.add_documents(native_documents(documents))
            self._give_warnings(known)

    def save(self, file: Path) -> None:
        """Writes a file that `load` and `kvpress chat` resume."""
        with self._lock:
            self._native.save(file)

    def _start(self, native: _core.Conversation) -> Self:
        self._native = native
        self._lock = threading.RLock()
        self._is_changing = False
        return self

    @contextmanager
    def _changing(self) -> Iterator[None]:
        with self._lock:
            if self._is_changing:
                raise InputError("a conversation cannot be added to from a callback of its own turn")
            self._is_changing = True
            try:
                yield
            finally:
                self._is_changing = False

    @contextmanager
    def _reading(self) -> Iterator[list[_core.Session]]:
        with self._lock:
            yield [self._native.session]
