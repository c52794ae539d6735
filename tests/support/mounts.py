import os
import shutil

import pytest


def in_own_mounts(script):
    """A prefix that runs the daemon after `script`, in a mount namespace of its own."""
    if os.geteuid() != 0 or not shutil.which("unshare"):
        pytest.skip("a private mount needs root")
    return ["unshare", "--mount", "sh", "-ec", f'{script}; exec "$@"', "sh"]
