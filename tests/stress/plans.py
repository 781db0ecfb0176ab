"""What a job does, and what is done to it. All of it follows from a seed and the options."""

import random
from typing import NamedTuple

TRANSPORTS = ("shm", "tcp", "mixed")
FAULTS = ("result", "hang", "alarm", "memory", "descriptors", "orphan", "segment", "agreement")
FAILURE_SECONDS = 3

# The detector judges after about 1.3 s, warns after 3.3 s, and expels after 3.8 s.
_PAUSES = {0.002: 5, 0.05: 3, 0.7: 1, 2.2: 1, 4.5: 1}


class Event(NamedTuple):
    """A rank asks for it at a step of its first thread. Signals come a little later."""

    kind: str  # "kill", "stop" or "sleep"
    rank: int
    round: int
    step: int
    delay: float
    seconds: float


class Plan(NamedTuple):
    seed: int
    transport: str
    hosts: list[int]
    threads: int
    rounds: int
    steps: int  # of a round
    events: list[Event]
    ends_in_deadlock: bool
    fault: str | None
    interrupts: float  # the share of the first thread's calls

    @property
    def size(self):
        return len(self.hosts)

    @property
    def has_kills(self):
        return any(event.kind == "kill" for event in self.events)

    def __str__(self):
        threads = f"{self.threads} thread{'s' * (self.threads > 1)}"
        return f"seed {self.seed}: {self.size} ranks, {threads}, {self.transport}"


def make_plan(seed, options):
    draw = random.Random(seed)
    transport = options.transport or TRANSPORTS[seed % len(TRANSPORTS)]
    size = options.ranks or max(options.kills + draw.randint(1, 3), draw.randint(2, 6))
    threads = options.threads or draw.choice((1, 1, 2, 3))
    hosts = [draw.randrange(3) if transport == "mixed" else 0 for _ in range(size)]
    rounds = options.rounds or (options.kills + 1 if options.kills else 12)
    steps = options.steps or (20 if options.kills else 100)

    def event(kind, rank, round, seconds=0):
        step = draw.randint(0, steps)  # the last stands for the end of the round
        return Event(kind, rank, round, step, draw.choice((0, draw.uniform(0, 0.01))), seconds)

    events = [
        event("kill", rank, draw.randrange(rounds))
        for rank in draw.sample(range(size), options.kills)
    ]
    for seconds in draw.choices(list(_PAUSES), list(_PAUSES.values()), k=options.pauses):
        kind = draw.choice(("stop", "sleep"))
        events.append(event(kind, draw.randrange(size), draw.randrange(rounds), seconds))
    ends_in_deadlock = draw.random() < options.deadlocks
    return Plan(
        seed, transport, hosts, threads, rounds, steps, events, ends_in_deadlock, options.plant,
        options.interrupts,
    )  # fmt: skip
