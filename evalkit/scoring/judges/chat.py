"""A chat model as the judge."""

import re
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from functools import partial
from pathlib import Path

from evalkit.integrations.aws.bedrock import Bedrock
from evalkit.records.case import Case
from evalkit.records.errors import InputError
from evalkit.records.settings import JudgeSettings
from evalkit.records.trace import Trace
from evalkit.scoring.judges.endpoint import Endpoint
from evalkit.scoring.judges.grade import CannotGrade, Grade, Grader
from evalkit.scoring.judges.prices import Prices
from evalkit.scoring.judges.prompt import INSTRUCTIONS, RUBRICS_FOLDER, read_rubric, rubric_files, transcript
from evalkit.scoring.judges.reply import BadReply, parse_reply
from evalkit.scoring.judges.service import Complete, Completion, Service, quoted
from evalkit.store.parsing import did_you_mean
from evalkit.store.redaction import current_redactor

SMALLEST_CONTEXT_TOKENS = 1024

_CUT_OFF = "was cut off at the token limit; raise max_tokens in [judge]"
_BAD_STOPS = {
    **dict.fromkeys(("length", "max_tokens"), _CUT_OFF),
    **dict.fromkeys(("refusal", "content_filter", "content_filtered", "guardrail_intervened"), "is a refusal"),
    **dict.fromkeys(("schema_enforcement_failed", "malformed_model_output", "error"), "is malformed"),
    "model_context_window_exceeded": "was cut off because the trace is too long for the model",
}


class ChatProvider:
    def __init__(self, settings: JudgeSettings, model: str, folder: Path) -> None:
        self.model = model
        self._settings = settings
        self._service: Service = Bedrock(settings) if settings.provider == "bedrock" else Endpoint(settings)
        self._prices = Prices(settings, model, self._service.url)
        self._rubric_files = rubric_files(folder)
        self._instructions: dict[str, str] = {}

    def definition(self, name: str) -> object:
        return [self.model, self._settings.temperature, self._settings.options, self._instructions_for(name)]

    def problems(self, names: list[str]) -> list[str]:
        problems = [*self._service.problems(), *self._prices.problems()]
        for name in names:
            try:
                self._instructions_for(name)
            except InputError as error:
                problems += error.problems
        return problems

    @asynccontextmanager
    async def open(self) -> AsyncIterator[Grader]:
        self._redact = current_redactor().record
        async with self._service.open() as complete:
            yield partial(self._grade, complete)

    def _instructions_for(self, name: str) -> str:
        if name not in self._instructions:
            if name not in self._rubric_files:
                advice = did_you_mean(name, sorted(self._rubric_files))
                raise InputError(f'the judge "{name}" has no rubric; write {RUBRICS_FOLDER}/{name}.txt, or {advice}')
            if not (rubric := read_rubric(self._rubric_files[name])):
                raise InputError(f"{self._rubric_files[name]}: the rubric is empty; say what earns 1 and what earns 0")
            self._instructions[name] = INSTRUCTIONS.format(name=name, rubric=rubric)
        return self._instructions[name]

    async def _grade(self, complete: Complete, name: str, case: Case, trace: Trace) -> Grade:
        text = transcript(name, self._redact(case), self._redact(trace))
        if len(text) > self._settings.max_input_chars:
            raise CannotGrade(
                f"the trace is too long for the judge: {len(text):,} characters, where max_input_chars in [judge] "
                f"is {self._settings.max_input_chars:,}; raise that if the model can read more"
            )
        self._prices.start_loading()
        completion = await complete(self._instructions_for(name), text)
        if _read_only_part(text, completion.input_tokens):
            raise CannotGrade(
                f"the trace is too long for the judge, which read only {completion.input_tokens:,} tokens of it; "
                "give the server a longer context"
            )
        value, reason = _score_and_reason(completion)
        return Grade(
            value=value,
            reason=reason,
            input_tokens=completion.input_tokens,
            output_tokens=completion.output_tokens,
            cost_usd=await self._prices.usd(completion),
            model=completion.model,
        )


def _score_and_reason(completion: Completion) -> tuple[float | None, str]:
    if completion.stop in _BAD_STOPS:
        problem = _BAD_STOPS[completion.stop]
    else:
        try:
            return parse_reply(completion.text)
        except BadReply as error:
            problem = str(error)
    return None, f"the judge's reply {problem}: {quoted(completion.text) or '(empty)'}"


def _read_only_part(text: str, input_tokens: int | None) -> bool:
    """Ollama drops what does not fit without a word. But no tokenizer spends less than one token on a word."""
    if input_tokens is None or input_tokens < SMALLEST_CONTEXT_TOKENS:
        return False
    return input_tokens < len(re.findall(r"\w+", text))
