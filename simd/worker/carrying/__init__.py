"""What an env carries from one episode into the next, found without its author's help.

`inventory` knows the env as it was built, and finds what has changed. `freezing` makes data of that, and `thawing` puts
it back in a new process. `carrier` is what the worker calls. docs/replay.md states the rules.
"""
