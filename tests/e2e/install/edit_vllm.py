"""Makes the one-line edits that let the installed vLLM run on an x86 CPU."""

import re
import sys
import sysconfig
from pathlib import Path

# (file, pattern that must match exactly once, replacement)
EDITS = [
    # x86 takes the model runner of Arm and POWER, as its own needs the unpublished triton-cpu.
    ("platforms/cpu.py", r"if .*\.X86 and not HAS_TRITON:", "if False:"),
    ("platforms/cpu.py", r"(return not HAS_TRITON) and .*\.X86", r"\1"),
    # Only the AVX2 kernels are built, also for a CPU that has AVX-512.
    (
        "platforms/cpu.py",
        r"if torch\.cpu\._is_avx512_supported\(\):(\n +if torch\.cpu\._is_avx512_bf16)",
        r"if False:\1",
    ),
    # It asks for the current GPU.
    (
        "distributed/kv_transfer/kv_connector/v1/mooncake/mooncake_connector.py",
        r"(self\.device_id =) .*current_device_index\(\)",
        r"\1 0",
    ),
]

if __name__ == "__main__":
    for name, pattern, replacement in EDITS:
        path = Path(sysconfig.get_path("purelib"), "vllm", name)
        text, count = re.subn(pattern, replacement, path.read_text())
        if count != 1:
            sys.exit(f"{name}: expected one match of {pattern!r}, found {count}")
        path.write_text(text)
