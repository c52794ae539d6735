"""A stand-in for RLBench, with toy tasks under real names. It has the original's interface and traps.

With STANDIN_FORK set it is the fork that PerAct and RVT use, and otherwise the makers' version.
"""

import cv2  # noqa: F401  Any of a user's imports may bring this in.
import pyrep  # noqa: F401
