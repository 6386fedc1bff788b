"""transformers' pipeline "kv-press-text-generation", with the arguments and results that it has in NVIDIA's package."""

from typing import Any

import torch
from transformers import AutoModelForCausalLM, Pipeline
from transformers.pipelines import PIPELINE_REGISTRY

from .._compiler import PressLike
from .._core import Phase
from .._errors import InputError, warn
from .cache import Cache
from .hooks import adopted, block_cache
from .prompt import Template
from .survey import decoder_of, stock_model

FOR_PROMPT = (
    "question",
    "questions",
    "answer_prefix",
    "max_context_length",
    "enable_thinking",
    "control_tokens_as_text",
)
FOR_MODEL = ("press", "max_new_tokens", "cache")
Options = dict[str, Any]


class KVPressTextGenerationPipeline(Pipeline):
    """Compresses a context once, and answers each question greedily from a fork of it.

    pipe(context, question=..., press=...) returns {"answer": text}, and with `questions`, {"answers": texts}. It also
    takes answer_prefix, max_new_tokens (50), max_context_length, enable_thinking, and an empty `cache` to fill. The
    likes of <|im_end|> in the texts stay text, unless control_tokens_as_text is False.
    """

    _load_tokenizer = True
    _load_processor = _load_image_processor = _load_feature_extractor = _load_video_processor = False

    def _sanitize_parameters(self, **options: Any) -> tuple[Options, Options, Options]:
        if options.get("question") is not None and options.get("questions") is not None:
            raise InputError("give question or questions, not both")
        if isinstance(options.get("questions"), str):
            raise InputError("questions must be a list; a single one is given as question")
        for name in sorted(options.keys() - {*FOR_PROMPT, *FOR_MODEL}):
            warn(f"the pipeline has no use for `{name}`")
        given = {name: value for name, value in options.items() if value is not None}
        for_prompt, for_model = (
            {name: given[name] for name in names if name in given} for names in (FOR_PROMPT, FOR_MODEL)
        )
        return for_prompt, for_model, {}

    def get_iterator(self, inputs: Any, num_workers: int, batch_size: int, *args: Any, **kwargs: Any) -> Any:
        """Several contexts go one at a time."""
        return super().get_iterator(inputs, num_workers, 1, *args, **kwargs)

    def preprocess(
        self,
        context: str,
        question: str = "",
        questions: list[str] | None = None,
        answer_prefix: str = "",
        max_context_length: int | None = None,
        enable_thinking: bool = False,
        control_tokens_as_text: bool = True,
    ) -> Options:
        """Puts the texts into the chat template, as tokens."""
        template = Template(self.tokenizer, enable_thinking, control_tokens_as_text)
        asked = [template.protect(own) for own in questions or [question]]
        answer_prefix = template.protect(answer_prefix, is_reply=True)
        opening, closing = template.frame(template.protect(context))
        ids = template.encode(opening)
        longest = self.tokenizer.model_max_length if max_context_length is None else max_context_length
        if len(ids) > longest:
            warn(f"the context has {len(ids)} tokens, and is cut to its first {longest}")
        return {
            "context": ids[:longest],
            "questions": [template.encode_continuation(own + closing + answer_prefix) for own in asked],
            "closing_tokens": len(template.encode_continuation(closing + answer_prefix)),
            "is_single": questions is None,
        }

    def _forward(
        self, prompt: Options, press: PressLike = None, max_new_tokens: int = 50, cache: Any = None
    ) -> Options:
        if max_new_tokens < 0:
            raise InputError(f"the number of new tokens cannot be {max_new_tokens}")
        if not isinstance(cache, Cache):
            empty = block_cache(decoder_of(stock_model(self.model))) if press is None else None
            cache = adopted(cache, empty or Cache(self.model, press, tokenizer=self.tokenizer))
        elif press is not None or cache.get_seq_length() > 0:
            raise InputError("a libkvpress.Cache for the pipeline must be empty, and holds the press itself")
        if prompt["context"]:
            cache.prefill(torch.tensor([prompt["context"]]))
        answers = [
            self._answer(cache.fork(), own, prompt["closing_tokens"], max_new_tokens) for own in prompt["questions"]
        ]
        return {"answer": answers[0]} if prompt["is_single"] else {"answers": answers}

    def postprocess(self, answers: Options) -> Options:
        """The answers are text already."""
        return answers

    def _answer(self, cache: Cache, question: list[int], closing_tokens: int, max_new_tokens: int) -> str:
        def next_token(ids: list[int], phase: Phase) -> int:
            cache._next_phase = phase
            inputs = {
                "input_ids": torch.tensor([ids], device=cache._host.layout.device),
                cache._host.cache_argument: cache,
            }
            return int(self.model(**inputs, logits_to_keep=1).logits[0, -1].argmax())

        phase = Phase.question
        if cache._press.reads_question and 0 < closing_tokens < len(question):
            next_token(question[:-closing_tokens], phase)  # The template's tokens must not guide the press.
            question, phase = question[-closing_tokens:], Phase.generated
        stop = self.model.generation_config.eos_token_id
        stop_tokens = stop if isinstance(stop, list) else [stop]
        answer: list[int] = []
        while len(answer) < max_new_tokens and not (answer and answer[-1] in stop_tokens):
            answer.append(next_token(answer[-1:], Phase.generated) if answer else next_token(question, phase))
        return str(self.tokenizer.decode(answer, skip_special_tokens=True))


PIPELINE_REGISTRY.register_pipeline(
    "kv-press-text-generation", pipeline_class=KVPressTextGenerationPipeline, pt_model=AutoModelForCausalLM
)
