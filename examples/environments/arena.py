"""Any one-player game of TextArena."""

import random
import threading
from contextlib import contextmanager

import textarena

LOCK = threading.Lock()


class TextArena:
    def reset(self, game, seed):
        self.random_state = random.Random(seed).getstate()
        with self._own_randomness():
            self.game = textarena.make(f"{game}-raw")  # which tells only what is new, and not the history again
            self.game.reset(num_players=1, seed=seed)
        return self._news()

    def step(self, text):
        with self._own_randomness():
            done, _ = self.game.step(text)
        rewards, _ = self.game.close() if done else ([0], None)
        return self._news(), rewards[0], done

    def _news(self):
        _, messages = self.game.get_observation()
        return "\n".join(message for sender, message, _ in messages if sender == textarena.GAME_ID)

    @contextmanager
    def _own_randomness(self):
        """The games draw from Python's global generator, and episodes run side by side."""
        with LOCK:
            random.setstate(self.random_state)
            yield
            self.random_state = random.getstate()
