"""The stand-in's `vehicle` module, whose step does not go through Robot's."""

import controller


class Driver(controller.Supervisor):
    def step(self):
        return controller._step(32)
