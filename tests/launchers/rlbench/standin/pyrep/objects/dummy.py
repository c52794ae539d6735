import numpy as np

from pyrep import library


class Dummy:
    def __init__(self, name_or_handle):
        library.call()
        if name_or_handle != "cam_cinematic_placeholder":
            raise RuntimeError(f"Handle {name_or_handle} does not exist.")

    def get_pose(self):
        return np.array([1.0, 0, 2, 0, 0, 0, 1])
