"""A rank of a stress job. It runs rounds of random steps, and tells the supervisor how they went.

In a job with kills, each thread ends each round with ``shrink``, with or without an error.
"""

import ctypes
import faulthandler
import gc
import json
import logging
import os
import pickle
import random
import signal
import sys
import threading
import time
import traceback
from pathlib import Path

import ucomm
from stress import calls, faults, interrupts
from stress.steps import Lane, Step

DERIVING_SHARE = 0.02


class _HeapFigures(ctypes.Structure):
    _fields_ = [
        (name, ctypes.c_size_t)
        for name in ["a", "b", "c", "d", "mapped", "f", "g", "used", "i", "j"]
    ]


def resources():
    gc.collect()
    figures = {
        "descriptors": len(os.listdir("/proc/self/fd")),
        "segments": Path("/proc/self/maps").read_text().count(" rw-s "),
        "objects": sys.getallocatedblocks(),
    }
    if mallinfo := getattr(ctypes.CDLL(None), "mallinfo2", None):
        mallinfo.restype = _HeapFigures
        heap = mallinfo()
        figures["heap"] = heap.mapped + heap.used
    return figures


class Rank:
    def __init__(self, plan, channel):
        self.plan = plan
        self.rank = int(os.environ["UCOMM_RANK"])
        self.channel = os.open(channel, os.O_WRONLY)
        self.events = [event for event in plan.events if event.rank == self.rank]
        self.events.sort(key=lambda event: (event.round, event.step))

    def tell(self, kind, **facts):
        facts |= {"kind": kind, "rank": self.rank, "time": time.monotonic()}
        os.write(self.channel, json.dumps(facts).encode() + b"\n")

    def run(self):
        logging.getLogger("ucomm").addFilter(
            lambda record: self.tell("warning", text=record.getMessage()[:3000])
        )
        host = self.plan.hosts[self.rank]
        os.environ["UCOMM_HOST"] = str(host)
        self.world = ucomm.world()
        lanes = [
            Lane(self.world.dup(), f"{self.plan.seed} {index}", self.rank, host)
            for index in range(self.plan.threads)
        ]
        lanes[0].interrupt_share = self.plan.interrupts  # only the main thread gets signals
        self.tell("joined", pid=os.getpid(), store=os.environ["UCOMM_STORE"],
                  token=os.environ["UCOMM_TOKEN"])  # fmt: skip
        self.world.shrink()  # nobody is killed before all have got here
        for round in range(self.plan.rounds):
            others = [
                threading.Thread(target=self.guarded, args=(self.run_round, lane, index, round),
                                 name=f"lane-{index}")
                for index, lane in enumerate(lanes) if index
            ]  # fmt: skip
            for thread in others:
                thread.start()
            self.run_round(lanes[0], 0, round)
            for thread in others:
                thread.join()
            if not self.plan.has_kills:
                self.tell("resources", figures=resources())
        if self.plan.ends_in_deadlock:
            self.deadlock(lanes[0].comms[0])
        self.tell("finished", interrupts=lanes[0].interrupts)

    def guarded(self, function, *arguments):
        try:
            function(*arguments)
        except BaseException:
            self.tell("problem", text=traceback.format_exc()[-3000:])
            time.sleep(3600)  # so that the others' errors do not bury this one

    def members(self, comm):
        return comm.group.translate(range(comm.size), self.world.group)

    def run_round(self, lane, index, round):
        comm, steps, calls_before = lane.comms[0], 0, lane.calls
        shared = random.Random(f"{self.plan.seed} {index} {round}")
        try:
            for steps in range(self.plan.steps):
                if index == 0:
                    self.reach(round, steps)
                lane.steps = round * self.plan.steps + steps
                take_step(lane, shared)
            steps = self.plan.steps
            lane.finish_all()
        except ucomm.RankFailedError as error:
            where = lane.current and lane.current.translate(
                range(lane.current.size), self.world.group
            )
            self.tell("error", lane=index, text=str(error), members=self.members(comm),
                      named=[where[rank] for rank in error.ranks] if where else [])  # fmt: skip
        if index == 0:
            self.reach(round, self.plan.steps)
            faults.plant(self.plan.fault, self.rank, round, lane)
        if self.plan.has_kills:
            for collective in comm.algorithms():  # an error may have come before some ranks set one
                comm.set_algorithm(collective, None)
            lane.restart(lane.invoke(comm.shrink))
        members = self.members(lane.comms[0])[: -1 if self.lies(round) else None]
        self.tell("round", lane=index, round=round, members=members, steps=steps,
                  calls=lane.calls - calls_before)  # fmt: skip

    def lies(self, round):
        return self.plan.fault == "agreement" and (self.rank, round) == (0, 1)

    def reach(self, round, step):
        while self.events and (self.events[0].round, self.events[0].step) <= (round, step):
            event = self.events.pop(0)
            self.tell("event", event=event)
            if event.kind == "sleep":
                time.sleep(event.seconds)

    def deadlock(self, comm):
        """This is found only if every pair of ranks has counted its messages alike."""
        try:
            comm.recv(ucomm.ANY, "never sent")
        except ucomm.DeadlockError:
            self.tell("deadlock")
        except ucomm.RankFailedError:
            if not self.plan.has_kills:
                raise


def take_step(lane, shared):
    """Ranks that lack a communicator draw the same numbers as those that have it."""
    comm, seed = shared.choice([lane.comms[0], *lane.comms]), shared.getrandbits(32)
    if shared.random() < DERIVING_SHARE:
        place = shared.randrange(1, len(lane.comms))
        comm = lane.comms[0] if shared.random() < 0.6 else comm
        old = lane.comms[place]
        lane.comms[place] = None if comm is None else calls.derive(Step(lane, comm, seed))
        if old is not None and lane.own.random() < 0.5:
            old.free()
    elif comm is not None:
        calls.take(Step(lane, comm, seed))
    lane.finish_some()


def main(plan, channel):
    faulthandler.enable()
    signal.signal(signal.SIGINT, signal.SIG_DFL)
    sys.unraisablehook = interrupts.report_unraisable
    gc.freeze()  # which keeps the collections before each measurement short
    rank = Rank(plan, channel)
    rank.guarded(rank.run)


if __name__ == "__main__":
    main(pickle.loads(bytes.fromhex(sys.argv[1])), sys.argv[2])
