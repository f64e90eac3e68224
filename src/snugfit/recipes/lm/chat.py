"""Turns a conversation into examples: each reply after exactly the prompt that it would get at inference.

A reply is trained through the token on which the model must stop. Replies share an example as long as the
next prompt begins with all that came before. Where a template rewrites earlier turns, a new example starts.
"""

import itertools
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from datetime import date
from functools import cached_property
from typing import NamedTuple

from snugfit.errors import InputError
from snugfit.recipes.lm.closing import Closings
from snugfit.recipes.lm.coverage import Coverage
from snugfit.recipes.lm.markers import QUESTION, REPLY, TEXT
from snugfit.recipes.lm.pretrained import Pretrained
from snugfit.recipes.lm.template import Template
from snugfit.text.conversations import Conversation
from snugfit.text.fields import BadRecord
from snugfit.text.turns import REASONING, Message
from snugfit.training.display import log

_DEFAULT_TEMPLATE = (
    "{% for message in messages %}"
    "{{ message.role | capitalize }}: {{ message.content }}"
    "{{ eos_token if message.role == 'assistant' }}{{ '\\n\\n' }}"
    "{% endfor %}"
    "{{ 'Assistant:' if add_generation_prompt }}"
)


class Marked(NamedTuple):
    ids: list[int]
    changes: list[int]  # the start and the end of each range of trained tokens


class _Turn(NamedTuple):
    prompt: str
    reply: str  # without its stop token
    stop: str
    follows_user: bool


class Rendered(NamedTuple):
    """A conversation whose first reply has been rendered. The others are rendered as they are needed."""

    turns: Iterator[_Turn]
    tokens: dict[str, list[int] | None]  # of that reply's texts, which the caller may tokenize in a batch


@dataclass
class _Draft:
    """An example that further replies may join. Its last token is `stop`, which is not in `text`."""

    text: str = ""
    stop: str = ""
    ids: list[int] = field(default_factory=list)
    changes: list[int] = field(default_factory=list)
    is_open: bool = True  # tokenizing the whole text gives these ids, as it would for a later prompt


class Chat:
    """Gives a tokenizer that has no template the default one, which is then saved with it."""

    def __init__(self, pretrained: Pretrained, today: date) -> None:
        """`today` is for templates that write the date, which must not change when a run resumes."""
        tokenizer, self._encode = pretrained.tokenizer, pretrained.encoder.encode
        if not tokenizer.chat_template:
            _give_default_template(pretrained)
        self._template = template = Template(tokenizer, today)
        try:
            if TEXT not in template.render(Conversation([QUESTION, REPLY], [])):
                raise BadRecord("the chat template leaves out the assistant's turns: give --chat-template")
        except BadRecord as error:
            raise InputError(f"{pretrained.source}: {error}") from error
        self._coverage = Coverage(template)
        self._ids = {text: id for text, id in tokenizer.get_added_vocab().items() if text.strip()}
        if tokenizer.eos_token is not None:
            self._ids[tokenizer.eos_token] = tokenizer.eos_token_id
        self._published = [text for text, id in self._ids.items() if id in pretrained.stop_tokens]
        self._closings = closings = Closings(template, self._ids, self._published, tokenizer.eos_token or "")
        self._stops = [*self._published, closings.of_text.stop, closings.of_calls.stop]
        if not all(self._stops):
            raise InputError(
                f"no token ends a turn in the chat template of {pretrained.source}, and it has no "
                "end-of-text token: give --chat-template"
            )
        self.stop_tokens = list(
            dict.fromkeys([*pretrained.stop_tokens, *map(self._ids.__getitem__, self._stops)])
        )
        # These are the template's variables that replies with reasoning have needed.
        self.switches: dict[str, bool] = {}

    @cached_property
    def markup_tokens(self) -> set[int]:
        """The added tokens that the template writes around turns."""
        written = self._template.source + self._template.attempt([QUESTION, REPLY])
        return {id for text, id in self._ids.items() if text in written or text in self._stops}

    def prompt(self, messages: list[Message], for_reasoning: bool = False) -> list[int]:
        reply = REPLY | ({REASONING: TEXT} if for_reasoning else {})
        try:
            conversation = Conversation([*messages, reply], [len(messages)])
            [exchange] = self._coverage.checked(conversation)
        except BadRecord as error:  # its remedies are flags of `lm train`, so they are cut off
            raise InputError(str(error).partition(". --")[0]) from error
        return self._encode(exchange.prompt)

    def render(self, conversation: Conversation) -> Rendered:
        turns = self._turns(conversation)
        first = list(itertools.islice(turns, 1))
        texts = [text for turn in first for text in (turn.prompt, turn.prompt + turn.reply + turn.stop)]
        return Rendered(itertools.chain(first, turns), dict.fromkeys(texts))

    def _turns(self, conversation: Conversation) -> Iterator[_Turn]:
        exchanges = zip(conversation.trained, self._coverage.checked(conversation), strict=True)
        for place, (prompt, reply, switches) in exchanges:
            self.switches |= switches
            has_calls = "tool_calls" in conversation.messages[place]
            closing = self._closings.of_calls if has_calls else self._closings.of_text
            follows_user = conversation.messages[place - 1]["role"] == "user"
            yield _Turn(prompt, *closing.close(reply, self._stops), follows_user)

    def encode(self, rendered: Rendered, length: int | None = None) -> list[Marked]:
        """It may stop after a reply whose prompt fills `length`, since later prompts are longer still."""
        drafts: list[_Draft] = []
        earlier = None
        for turn in rendered.turns:
            if not (drafts and self._lead_into(drafts[-1], turn.prompt)):
                drafts.append(_Draft())
            self._extend(drafts[-1], turn, rendered.tokens)
            # A template may drop the reasoning before calls, but it has done so by the user's next turn.
            only_grows = earlier and turn.follows_user and turn.prompt.startswith(earlier)
            if length and only_grows and drafts[-1].changes[-2] >= length:
                break
            earlier = turn.prompt
        return [Marked(draft.ids, draft.changes) for draft in drafts]

    def _lead_into(self, draft: _Draft, prompt: str) -> bool:
        """Whether a prompt goes on from the draft, perhaps after another token that the model stops on."""
        if draft.is_open and prompt.startswith(draft.text):
            for stop in (draft.stop, *self._published):
                if prompt.startswith(stop, len(draft.text)):
                    draft.stop, draft.ids[-1] = stop, self._ids[stop]
                    return True
        return False

    def _extend(self, draft: _Draft, turn: _Turn, known: Mapping[str, list[int] | None]) -> None:
        """A tokenizer never merges across an added token, so only the text from the last stop is encoded."""
        prompt, reply, stop, _ = turn
        new = prompt[len(draft.text) :]
        seen, whole = (known.get(text) or self._encode(text) for text in (new, new + reply + stop))
        draft.is_open = whole[: len(seen)] == seen and whole[-1] == self._ids[stop]
        written = whole[len(seen) :] if draft.is_open else [*self._continuation(reply), self._ids[stop]]
        seen = seen[1:] if draft.ids else seen
        draft.ids += seen + written
        draft.changes += len(draft.ids) - len(written), len(draft.ids)
        draft.text, draft.stop = prompt + reply, stop

    def _continuation(self, text: str) -> list[int]:
        """The tokens of a text that follows others, without the space that some tokenizers put first."""
        for before in "0a":
            start, whole = self._encode(before), self._encode(before + text)
            if whole[: len(start)] == start:
                return whole[len(start) :]
        return self._encode(text)


def _give_default_template(pretrained: Pretrained) -> None:
    tokenizer = pretrained.tokenizer
    if tokenizer.eos_token is None:
        raise InputError(
            f"{pretrained.source} has no chat template, and no end-of-text token for the default"
        )
    tokenizer.chat_template = "{{ bos_token }}" * len(pretrained.start_tokens) + _DEFAULT_TEMPLATE
    log.info(
        "%s has no chat template, so it gets the default: %r",
        *(pretrained.source, f"User: ...\n\nAssistant: ...{tokenizer.eos_token}\n\n"),
    )
