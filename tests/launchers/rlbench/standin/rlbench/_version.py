import os

FORK = "STANDIN_FORK" in os.environ
