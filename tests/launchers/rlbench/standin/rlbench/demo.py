class Demo:
    def __init__(self, observations, random_seed=None, num_reset_attempts=None):
        self._frames, self.random_seed, self.num_reset_attempts = observations, random_seed, num_reset_attempts

    def __len__(self):
        return len(self._frames)

    def __getitem__(self, index):
        return self._frames[index]

    def __reduce__(self):
        raise TypeError("nothing of RLBench's may be pickled")
