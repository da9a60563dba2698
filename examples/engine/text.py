"""Turns prompts into tokens, and the tokens of many requests into text that can be read."""

from collections import deque
from collections.abc import Sequence
from typing import Any

import transformers

from engine import EngineError
from engine.scheduler import Request

PART_OF_A_CHARACTER = "\ufffd"  # What a tokenizer decodes incomplete UTF-8 as.


class Tokenizer:
    def __init__(self, name: str, vocabulary: int) -> None:
        try:
            self._tokenizer: Any = transformers.AutoTokenizer.from_pretrained(
                name, trust_remote_code=False
            )
        except Exception as error:
            reason = " ".join(str(error).split())
            raise EngineError(f"the tokenizer of {name} cannot be loaded: {reason}") from error
        if len(self._tokenizer) <= len(self._tokenizer.get_added_vocab()):
            raise EngineError(f"{name} has no tokenizer")  # transformers makes up an empty one.
        self._vocabulary = vocabulary
        self.stop_tokens: set[int] = {self._tokenizer.eos_token_id} - {None}

    def encode(self, prompt: str, *, raw: bool = False) -> list[int]:
        """As a user's turn, if the model has a chat template and `raw` is false."""
        if any("\ud800" <= character <= "\udfff" for character in prompt):
            raise EngineError("it is not valid UTF-8")
        chat = bool(self._tokenizer.chat_template) and not raw
        if chat:
            turns = [{"role": "user", "content": prompt}]
            try:
                prompt = self._tokenizer.apply_chat_template(
                    turns, add_generation_prompt=True, tokenize=False
                )
            except Exception as error:
                raise EngineError(f"the chat template fails ({error}); try --raw") from error
        tokens: list[int] = self._tokenizer.encode(
            prompt, add_special_tokens=not chat, verbose=False
        )
        if (last := max(tokens, default=0)) >= self._vocabulary:
            raise EngineError(f"it has the token {last}, and the model only {self._vocabulary}")
        return tokens

    def decode(self, tokens: list[int]) -> str:
        options = {"skip_special_tokens": True, "clean_up_tokenization_spaces": False}
        return str(self._tokenizer.decode(tokens, **options))


class TextStream:
    """A token may hold part of a character, and its leading space may depend on the token before.
    So tokens are decoded after those last shown, and are held back until their text is whole."""

    def __init__(self, tokenizer: Tokenizer, prompt: list[int]) -> None:
        self._decode, self._shown = tokenizer.decode, prompt
        self._held: list[int] = []

    def add(self, token: int) -> str:
        self._held.append(token)
        text = self._held_text()
        if not text or text.endswith(PART_OF_A_CHARACTER):
            return ""
        self._shown, self._held = self._held, []
        return text

    def finish(self) -> str:
        """What is still held, less a character that the token limit cut short."""
        return self._held_text().rstrip(PART_OF_A_CHARACTER)

    def _held_text(self) -> str:
        return self._decode(self._shown + self._held)[len(self._decode(self._shown)) :]


class Printer:
    """Prints the answers in order. The first unfinished one streams, and the others, which are
    generated alongside it, are kept until their turn."""

    def __init__(
        self, tokenizer: Tokenizer, prompts: list[str], requests: Sequence[Request]
    ) -> None:
        self._streams = {request: TextStream(tokenizer, request.prompt) for request in requests}
        self._queue = deque(requests)
        self._unprinted = dict.fromkeys(requests, "")
        if len(requests) > 1:
            for index, (prompt, request) in enumerate(zip(prompts, requests, strict=True)):
                gap = "\n" if index else ""
                self._unprinted[request] = f"{gap}[{index + 1}] {prompt}\n"

    def add(self, request: Request, token: int) -> None:
        stream = self._streams[request]
        self._unprinted[request] += "" if request.stopped else stream.add(token)
        if request.done:
            self._unprinted[request] += stream.finish() + "\n"
        while self._queue:
            first = self._queue[0]
            print(self._unprinted[first], end="", flush=True)
            self._unprinted[first] = ""
            if not first.done:
                break
            self._queue.popleft()
