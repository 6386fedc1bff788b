"""The documents, questions and messages that users give, checked and in the form that the library takes."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from ._errors import InputError


@dataclass(frozen=True)
class Document:
    """A text that is compressed on its own. No press evicts from it if it is protected."""

    text: str
    protect: bool = False


Documents = str | Document | Sequence[str | Document]


def checked_text(text: object, what: str) -> str:
    if not isinstance(text, str):
        raise InputError(f"{what} must be a str, but got {type(text).__name__}")
    try:
        text.encode()
    except UnicodeEncodeError as error:
        raise InputError(f"{what} has half of a surrogate pair at character {error.start + 1}") from None
    return text


def native_documents(documents: Documents) -> list[tuple[str, bool]]:
    given = documents if isinstance(documents, Sequence) and not isinstance(documents, str | bytes) else [documents]
    each = [own if isinstance(own, Document) else Document(own) for own in given]
    return [(checked_text(document.text, "a document"), document.protect) for document in each]


def native_message(message: Mapping[str, str]) -> tuple[str, str]:
    if not isinstance(message, Mapping) or message.keys() != {"role", "content"}:
        raise InputError(f"a message must be a dict of a role and a content, but got {message!r:.60}")
    return checked_text(message["role"], "a message's role"), checked_text(message["content"], "a message's content")
