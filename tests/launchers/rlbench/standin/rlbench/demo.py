from rlbench._version import FORK


class Demo:
    if FORK:

        def __init__(self, observations, random_seed=None):
            self._observations, self.random_seed, self.variation_number = observations, random_seed, 0

    else:

        def __init__(self, observations, random_seed=None, num_reset_attempts=None):
            self._observations, self.random_seed = observations, random_seed
            self.num_reset_attempts = num_reset_attempts

    def __len__(self):
        return len(self._observations)

    def __getitem__(self, index):
        return self._observations[index]
