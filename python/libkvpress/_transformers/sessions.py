"""A session of the library for each row of a batch, and how a model's passes feed them."""

import copy
import dataclasses
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any, NoReturn, Self

import torch
from transformers import DynamicCache, PreTrainedTokenizerBase

from .. import _core
from .._compiler import Compiler, PressLike
from .._compressed import Compressed
from .._core import Phase
from .._errors import InputError
from .batch import Batch
from .further_passes import FurtherPasses
from .packed_pass import Host, PackedPass, RowsThrough
from .prompt import Template, template_of
from .recurrence import State
from .survey import Layout


@dataclass
class Row:
    session: _core.Session
    state: State = None  # Of a hybrid's recurrent layers
    fed: int = 0  # The caller's tokens, without padding and without those that a press has added
    # Those tokens, or None once it has been fed embeddings
    ids: torch.Tensor | None = dataclasses.field(default_factory=lambda: torch.empty(0, dtype=torch.long))

    def fork(self) -> "Row":
        return dataclasses.replace(self, session=self.session.fork(), state=copy.deepcopy(self.state))


class SessionCache(DynamicCache, Compressed):
    """A `Cache` as the hooks on its model know it."""

    _next_phase: Phase | None  # None if the next pass's length tells it

    def __init__(
        self,
        layout: Layout,
        press: PressLike,
        cache_dtype: str,
        protected_tokens: int,
        seed: int,
        tokenizer: PreTrainedTokenizerBase | None,
    ) -> None:
        super().__init__()
        self._given_press = press
        self._press = Compiler(layout).compile(press).bound_to(layout.info)
        self._host = Host(layout, self._press.needs())
        self._template = Template(tokenizer) if tokenizer is not None else None
        if self._template is None and self._press.runs_model:
            self._template = template_of(layout.model)
        session = _core.Session(layout.info, self._press, cache_dtype, protected_tokens, seed)
        self._empty = Row(session, layout.recurrence.new_state() if layout.recurrence else None)
        self._lock = threading.RLock()
        self.reset()

    def fork(self) -> Self:
        """An independent copy that shares the compressed context, so that each question can have its own."""
        with self._lock:
            fork = object.__new__(type(self))
            fork.__dict__ = vars(self) | {"_rows": [row.fork() for row in self._rows], "_lock": threading.RLock()}
        return fork

    def reset(self) -> None:
        """Empties the cache."""
        with self._lock:
            self._rows = [self._empty.fork()]
            self._columns = 0
            self._has_question = False
            self._next_phase = Phase.context

    def get_seq_length(self, layer_idx: int = 0) -> int:
        """The tokens seen, from which transformers takes positions. `stats()` tells what is left of them."""
        return self._columns

    def update(self, *args: Any, **kwargs: Any) -> NoReturn:
        """Is refused. The cache takes its entries through the model that it was made for."""
        model = type(self._host.layout.model).__name__
        raise InputError(
            f"this cache works only in a whole pass of the {model} that it was made for, or its base_model"
        )

    @contextmanager
    def _reading(self) -> Iterator[list[_core.Session]]:
        with self._lock:
            yield [row.session for row in self._rows]

    def _forward(self, forward: Callable[..., Any], arguments: dict[str, Any]) -> Any:
        """In place of the decoder's forward()."""
        batch = Batch.of(
            {"output_attentions": self._host.layout.model.config.output_attentions}
            | {name: value for name, value in arguments.items() if value is not None}
        )
        with self._lock:
            phase = self._next_phase
            if phase is None:
                phase = Phase.generated if batch.is_real.shape[1] == 1 else Phase.question
            output = self._feed(forward, batch, phase)
            self._next_phase = None
        for name, value in list(output.items()):
            if isinstance(value, RowsThrough):
                output[name] = self
            elif name in ("last_hidden_state", "hidden_states"):
                output[name] = tuple(map(batch.unpacked, value)) if isinstance(value, tuple) else batch.unpacked(value)
            elif name == "router_logits":
                output[name] = tuple(batch.unpacked(layer[None]).flatten(0, 1) for layer in value)
        return output.to_tuple() if arguments.get("return_dict") is False else output

    def _feed(self, forward: Callable[..., Any], batch: Batch, phase: Phase, protect: bool = False) -> Any:
        try:
            known = self.warnings()
        except InputError as error:
            raise InputError("a pass on this cache has failed; reset() it, or use a fork made earlier") from error
        rows = self._rows_for(batch, phase)
        active = [(index, row, count) for index, (row, count) in enumerate(zip(rows, batch.counts)) if count]
        counts, states = [count for _, _, count in active], [row.state for _, row, _ in active]
        for _, row, count in active:
            self._prepare(row.session, count, phase, protect)
        self._rows = rows

        def run(step: _core.Step) -> Any:
            return PackedPass(self._host, step, counts, states).run(forward, **batch.packed())

        output = _core.run_step([row.session for _, row, _ in active], counts, phase, run)
        self._columns += batch.is_real.shape[1]
        self._has_question |= phase == Phase.question
        for index, row, count in active:
            ids = batch.token_ids(index)
            row.fed += count
            row.ids = None if ids is None or row.ids is None else torch.cat([row.ids, ids])
            if phase == Phase.context:
                self._finish_context(row, ids.tolist() if ids is not None and self._press.runs_model else [])
        self._give_warnings(known)
        return output

    def _rows_for(self, batch: Batch, phase: Phase) -> list[Row]:
        """Checks `batch`, and changes nothing. A batch of several times the rows, as for beams, gets forks of them."""
        repeats, rest = divmod(len(batch.rows), len(self._rows))
        if rest:
            raise InputError(f"the cache has {len(self._rows)} rows, but the batch has {len(batch.rows)}")
        rows = [row for row in self._rows for _ in range(repeats)]
        batch.check_follows(self._columns, [row.fed for row in rows])
        if not any(batch.counts):
            raise InputError("the attention_mask leaves no token to feed")
        if phase == Phase.context and self._press.runs_model and batch.rows.is_floating_point():
            raise InputError("this press has the model repeat the context, so it needs input_ids, not inputs_embeds")
        self._check_length(max(row.fed + count for row, count in zip(rows, batch.counts)))
        return [row.fork() for row in rows] if repeats > 1 else rows

    def _prepare(self, session: _core.Session, tokens: int, phase: Phase, protect: bool) -> None:
        if phase == Phase.context:
            session.protect_next(tokens if protect else 0)  # Either way it ends the span before.
            session.announce_context(tokens)
        elif phase == Phase.generated and self._press.reads_question and not self._has_question:
            session.warn("this press acts on a question, and got none; feed the context alone, with Cache.prefill()")

    def _finish_context(self, row: Row, tokens: list[int]) -> None:
        info = self._template.prompt_info(tokens) if self._template and tokens else _core.PromptInfo()
        row.session.finish_context(tokens, FurtherPasses(self._host, row.state, row.session.tokens_seen()), info)

    def _check_prefix(self, ids: torch.Tensor, mask: torch.Tensor | None) -> None:
        """`ids` ([batch, tokens]) are all so far, and some more."""
        if ids.shape[1] <= self._columns or len(ids) % len(self._rows):
            return  # The pass will say what is wrong with them.
        earlier = ids[:, : self._columns].cpu()
        for index, own in enumerate(earlier):
            fed = self._rows[index * len(self._rows) // len(ids)].ids
            real = own if mask is None else own[mask[index, : len(own)].cpu().bool()]
            if fed is not None and len(fed) == len(real) and not fed.equal(real):
                raise InputError(
                    f"these ids do not start with the {self._columns} that the cache has seen; "
                    "generate() takes all ids so far, and another prompt needs a new Cache or reset()"
                )

    def _check_length(self, tokens: int) -> None:
        if self._host.layout.length_limit and tokens > self._host.layout.length_limit[0]:
            limit, rope = self._host.layout.length_limit
            raise InputError(f"libkvpress.Cache serves a model with {rope} only up to {limit} tokens, not {tokens}")
