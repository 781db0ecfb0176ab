"""The C compiler for tests that build a helper."""

import os
import shlex

CC = shlex.split(os.environ.get("CC", "cc"))
