"""The options for output: Open MPI's tags and files, and MPICH's patterns."""

import os
import re
import time

from ucomm.bootstrap.launcher.output import OutputStyle
from ucomm.dropin.mpiexec.options import Settings, keyword, refusal

_DIRECTIVES = ("tag", "rank", "timestamp", "merge-stderr-to-stdout", "directory", "filename")
_STREAMS = {1: "stdout", 2: "stderr"}
_FIELD = re.compile(r"%(.?)", re.DOTALL)


class MpiOutputStyle(OutputStyle):
    """The style that a job's settings ask for. ``host_of`` has the name of each rank's host."""

    def __init__(self, job: Settings, host_of: list[str]) -> None:
        super().__init__()
        self._host_of = host_of
        self._proxy_of = {name: index for index, name in enumerate(dict.fromkeys(host_of))}
        self._prefix = job.last("prefix")
        self._patterns = {stream: job.last(name) for stream, name in _STREAMS.items()}
        self._chosen = {
            "filename": job.last("output file"),
            "directory": job.last("output directory"),
        }
        for item in filter(None, ",".join(job.all("output")).split(",")):
            directive, *qualifiers = item.split(":")
            word, _, value = directive.partition("=")
            word = keyword("--output", word, _DIRECTIVES)
            if word in ("directory", "filename") and not value:
                raise refusal(f"--output {item}", f"write {word}=NAME")
            self._chosen[word] = value or word
            for qualifier in qualifiers:
                self.copies = keyword("--output", qualifier, ("copy", "nocopy")) == "copy"
        self._chosen = {word: value for word, value in self._chosen.items() if value}
        self._job_name = f"ucomm-{os.uname().nodename}-{os.getpid()}@1"
        self.merges = "merge-stderr-to-stdout" in self._chosen
        files = self._chosen.keys() & {"directory", "filename"}
        if len(files) + any(self._patterns.values()) > 1 or (self.merges and self._patterns[2]):
            raise refusal("two destinations for one stream", "give one option for its file")
        self.tells_streams_apart = bool(self._chosen) or any(self._patterns.values())
        for pattern in (self._prefix, *self._patterns.values()):
            self._expand(pattern, 0)  # so that a bad one starts no rank

    def prefix(self, rank: int, size: int, stream: int) -> bytes:
        tags = f"[{time.ctime()}]" if "timestamp" in self._chosen else ""
        if "tag" in self._chosen:
            tags += f"[1,{rank}]"
        elif "rank" in self._chosen:
            tags += f"[{rank}]"
        if tags:
            tags += f"<{_STREAMS[stream]}>: "
        return os.fsencode(tags + self._expand(self._prefix, rank))

    def path(self, rank: int, stream: int) -> str:
        number = str(rank).zfill(len(str(len(self._host_of))))
        if folder := self._chosen.get("directory"):
            return os.path.join(folder, self._job_name, f"rank.{number}", _STREAMS[stream])
        if name := self._chosen.get("filename"):
            return f"{name}.{self._job_name}.{number}.{_STREAMS[stream][3:]}"
        return self._expand(self._patterns[stream], rank)

    def _expand(self, pattern: str, rank: int) -> str:
        """Fill in one of MPICH's patterns: the rank, its job, its host's number and name."""
        host = self._host_of[rank]
        fields = {"r": rank, "g": 0, "p": self._proxy_of[host], "h": host, "%": "%"}
        try:
            return _FIELD.sub(lambda found: str(fields[found[1]]), pattern)
        except KeyError as error:
            raise refusal(f"%{error.args[0]} in {pattern!r}", "it takes %r, %g, %p, %h") from None
