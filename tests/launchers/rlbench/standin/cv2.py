"""What importing opencv-python does to Qt."""

import os

os.environ["QT_QPA_PLATFORM_PLUGIN_PATH"] = os.path.join(os.path.dirname(__file__), "cv2/qt/plugins")
