"""The hash that TCP proofs are made with, against the test vectors of SipHash's authors."""

import ctypes
import subprocess

from support.compiler import CC
from support.manual import ROOT

SOURCE = """
#include "siphash.h"
void hash(Bits128 *key, uint64_t *words, int count, Bits128 *tag) {
    *tag = siphash(*key, words, count);
}
"""
TAGS = {
    0: "a3817f04ba25a8e66df67214c7550293",
    1: "3b62a9ba6258f5610f83e264f31497b4",
    5: "df6a301e95c95dad97ae0cc8c6913bd8",
}


def test_tags_match_the_vectors(tmp_path):
    library, headers = tmp_path / "siphash.so", ROOT / "src/ucomm/core/sys"
    command = [*CC, "-shared", "-fPIC", f"-I{headers}", "-o", library, "-x", "c", "-"]
    subprocess.run(command, input=SOURCE, text=True, check=True, timeout=60)
    tag = ctypes.create_string_buffer(16)
    for words, expected in TAGS.items():
        ctypes.CDLL(str(library)).hash(bytes(range(16)), bytes(range(8 * words)), words, tag)
        assert tag.raw.hex() == expected
