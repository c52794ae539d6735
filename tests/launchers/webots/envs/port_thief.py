"""A prefix that takes Webots' port after simd has chosen it, as another program might, and then runs Webots."""

import os
import socket
import sys

port = next(int(argument.partition("=")[2]) for argument in sys.argv if argument.startswith("--port="))
stolen = socket.create_server(("127.0.0.1", port))
stolen.set_inheritable(True)
os.execv(sys.argv[1], sys.argv[1:])
