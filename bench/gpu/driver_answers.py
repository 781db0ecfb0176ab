"""What the simulated driver answers to the open questions, and where a real one differs."""

UNASKED = "cannot be asked"

_EXPORTED = ["plain", "inner", "small"]
_NOT_EXPORTED = ["pool", "managed", "pinned", "hand-mapped"]
_BLOCKING = [
    "an open",
    "a close",
    "an allocation",
    "a free",
    "a registration",
    "ending a registration",
    "loading a kernel",
]
_UNSAFE_IN_A_CAPTURE = ["export", "open", "close", "event query"]

# A rehearsal fails unless the simulator gives just these.
ASSUMED = {
    **{f"{kind} memory can be exported": "yes" for kind in _EXPORTED},
    **{f"{kind} memory can be exported": "no" for kind in _NOT_EXPORTED},
    **{f"{kind} memory's attribute agrees": "yes" for kind in _EXPORTED + _NOT_EXPORTED},
    "a process can open its own handle": "no",
    "a second open gives the same address": "yes",
    "an inner address's handle opens at the base": "yes",
    "closes that three opens allow": "3",
    "two small allocations share a mapping": "no",
    "a freed allocation's handle opens": "no",
    "freed memory has a buffer id": "no",
    "the next allocation has the same address": "yes",
    "the next allocation has the same buffer id": "no",
    "the next allocation has the same handle": "no",
    "while a stream waits, an export blocks": "no",
    **{f"while a stream waits, {call} blocks": "yes" for call in _BLOCKING},
    "a waiting stream holds up others": "no",
    **{f"another thread's {call} breaks a capture": "yes" for call in _UNSAFE_IN_A_CAPTURE},
    **{f"a relaxed thread's {call} breaks a capture": "no" for call in _UNSAFE_IN_A_CAPTURE},
}


def differences(answers: dict[str, str]) -> list[str]:
    """A line for each answer that is not the assumed one. Others, such as times, have none."""
    return [
        f"Differs, {question}: {answers.get(question, 'no answer')}; the simulator: {assumed}"
        for question, assumed in ASSUMED.items()
        if answers.get(question) not in (assumed, UNASKED)
    ]
