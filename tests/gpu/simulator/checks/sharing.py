"""Memory that processes share. Each check runs in a process that has not yet used CUDA."""

import os

from .tools import (
    OK,
    SIZE,
    Peer,
    allocate,
    as_handle,
    cu,
    download,
    export,
    pinned,
    status,
    upload,
    use_device,
)


def taken():
    free_bytes, total_bytes = cu.MemGetInfo()
    return total_bytes - free_bytes


def free(address):
    cu.MemFree(address)


def mapped(exported):
    return int(cu.IpcOpenMemHandle(as_handle(exported), 1))


def check_a_mapping_keeps_freed_memory_taken_for_everybody():
    os.environ["UCOMM_STORE"] = f"job {os.getpid()}"
    owner, bystander = Peer(), Peer()
    stranger = Peer(UCOMM_STORE=f"other job {os.getpid()}")
    elsewhere = Peer(CUDA_VISIBLE_DEVICES="1")
    use_device()

    def seen():
        assert stranger(taken) == elsewhere(taken) == 0
        return {taken(), owner(taken), bystander(taken)}

    addresses = [owner(allocate, nbytes) for nbytes in (1, 20, 300)]
    exported = owner(export, addresses[1])
    mapping = mapped(exported)
    assert mapped(exported) == mapping
    allocate(4000)
    assert seen() == {4321}
    for address in addresses:
        owner(free, address)
    cu.IpcCloseMemHandle(mapping)
    assert seen() == {4020}
    cu.IpcCloseMemHandle(mapping)
    assert seen() == {4000}


def check_a_dead_owners_memory_lasts_as_long_as_its_mapping():
    os.environ["UCOMM_STORE"] = f"job {os.getpid()}"
    owner = Peer()
    use_device()
    owner(allocate)
    mapping = mapped(owner(export, owner(upload, b"theirs")))
    owner.kill()
    assert download(mapping, 6) == b"theirs" and taken() == 6
    cu.IpcCloseMemHandle(mapping)
    assert taken() == 0


def check_an_old_mapping_is_in_the_way_of_a_new_one():
    owner = Peer()
    use_device()
    address = owner(allocate)
    stale = owner(export, address)
    mapping = mapped(stale)
    owner(free, address)
    assert owner(upload, b"new") == address
    current = owner(export, address)
    assert download(mapping) == bytes(SIZE)
    assert status.IpcOpenMemHandle(as_handle(current), 1) == "ALREADY_MAPPED"
    cu.IpcCloseMemHandle(mapping)
    assert status.IpcOpenMemHandle(as_handle(stale), 1) == "INVALID_HANDLE"
    assert download(mapped(current), 3) == b"new"


def check_only_plain_allocations_can_be_exported():
    owner = Peer()
    use_device()
    address = allocate()
    assert export(address + 8) == export(address) and status.IpcGetMemHandle(address) == OK
    mapping = mapped(owner(export, owner(allocate)))
    others = cu.MemAllocAsync(8, 0), cu.MemAllocManaged(8, 1), pinned(), mapping
    assert set(map(status.IpcGetMemHandle, others)) == {"INVALID_VALUE"}
