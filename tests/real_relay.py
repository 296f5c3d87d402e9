"""For tests that need real Relay."""

import os

from relay_gym.compilers.backends.relay import toolchain
from support import require


def require_relay():
    present = os.environ.get(toolchain.SETTING) or toolchain.relay_installed()
    require(present, "real Relay is absent: run `relay-gym toolchain install relay`")
