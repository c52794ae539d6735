"""A wrapper that takes memory on demand. It needs only Gymnasium."""

import gymnasium


class Hoarder(gymnasium.Wrapper):
    megabytes = 0

    def step(self, action):
        if self.megabytes and not hasattr(self, "hoard"):
            self.hoard = b"x" * self.megabytes * 10**6
        return super().step(action)
