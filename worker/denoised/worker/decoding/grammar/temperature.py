"""Follows the temperatures that a Lark grammar sets."""

import json

from llguidance import LLInterpreter

from denoised.worker.decoding.grammar.compiler import COLDEST


class TemperatureReader:
    """As in llguidance, a temperature holds until the grammar sets another."""

    def __init__(self, interpreter: LLInterpreter) -> None:
        self.unread: list[int] = []  # tokens that the matcher has consumed since the last reading
        self._interpreter: LLInterpreter | None = interpreter.deep_copy()
        self._temperature = 0.0
        self._started = False

    def read(self) -> float | None:
        """The temperature for the next token. None if the grammar has set none yet."""
        unread, self.unread = self.unread, []
        try:
            if not self._started:
                self._started = True
                self._look()
            for token in unread:
                if self._interpreter is not None:
                    self._interpreter.commit_token(token)
                    self._look()
        except ValueError:  # the matcher is the judge of tokens: this one only loses its place
            self._interpreter = None
        if not self._temperature:
            return None
        return self._temperature if self._temperature > 2 * COLDEST else 0.0

    def _look(self) -> None:
        assert self._interpreter is not None
        self._temperature = json.loads(self._interpreter.compute_mask()[1])["temperature"]
