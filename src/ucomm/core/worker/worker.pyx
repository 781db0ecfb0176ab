"""The Python owner of an engine: its UCX context and worker, its peers, and its progress thread."""

cimport cython
from libc.stdint cimport int64_t, uint64_t
from libc.stdlib cimport calloc, free, realloc
from libc.string cimport memcpy, memset, strcpy
from posix.dlfcn cimport RTLD_LAZY, dlopen, dlsym
from posix.unistd cimport close, getppid

from ucomm.core.fault.finalize cimport destroy, leave, register_engine
from ucomm.core.fault.peer_monitor cimport monitor_peers, monitor_store
from ucomm.core.p2p.connection cimport install_control_handler
from ucomm.core.p2p.device_pipeline cimport install_pipelines
from ucomm.core.p2p.matching cimport install_message_handlers
from ucomm.core.p2p.progress cimport serve
from ucomm.core.sys.interrupts cimport despite_interrupt
from ucomm.core.sys.list cimport make_empty, resize
from ucomm.core.sys.segments cimport (
    SegmentName, attach_segment, create_segment, detach_segment, withdraw_name)
from ucomm.core.sys.system cimport (
    EFD_CLOEXEC, EFD_NONBLOCK, EPOLL_CLOEXEC, epoll_create1, eventfd, eventfd_write)
from ucomm.core.transport.admission cimport (
    begin_listening, end_listening, forget_keys, take_key, with_key)
from ucomm.core.transport.dispatch cimport connect
from ucomm.core.transport.engine cimport Engine, Peer, lock, unlock, unlock_after_change
from ucomm.core.transport.inbox_segment cimport InboxAddress
from ucomm.core.transport.passwords cimport PASSWORD_BYTES, SECRET_BYTES, password_of
from ucomm.core.transport.protocol cimport credit_among
from ucomm.core.transport.shm_endpoint cimport ShmEndpoint, open_shm_endpoints
from ucomm.core.transport.shm_rendezvous cimport install_rendezvous_handlers
from ucomm.core.transport.ucx_endpoint cimport (
    check, create_strided_datatype, limit_rc_fragment, start_catching_log, stop_catching_log)
from ucomm.core.ucx cimport ucp
from ucomm.core.ucx.hooks cimport guard_descriptors, secure_free_descriptors

import os
import struct
import sys
import threading
from collections import Counter

from ucomm.core.sys.interrupts import WeakMembers
from ucomm.core.ucx import config, loader, worker_settings
from ucomm.core.ucx.tls import allows, allows_network, allows_shared_memory
from ucomm.errors import ClosedError, ConfigError, TransportError

cdef extern from "<ucp/api/ucp.h>" nogil:
    ucp.ucs_status_t ucp_init_version(
        unsigned major, unsigned minor, const ucp.ucp_params_t* params, ucp.ucp_config_t* config,
        ucp.ucp_context_h* context)

cdef enum:
    SEGMENT_OVERHEAD = 128  # bytes of a UCX segment taken by its own headers and our password
    TRIAL_SEGMENT = 8388608  # bytes; more than the inboxes of all but the largest hosts

cdef extern from "<sys/prctl.h>" nogil:
    enum:
        PR_SET_PTRACER
    int prctl(int option, unsigned long value, ...)

cdef bytes INBOXES_MARK = b"ucomm/i1"  # starts an address that names a segment of inboxes
cdef object workers_with_rma = WeakMembers()  # those created with UCP_FEATURE_RMA


@cython.final
cdef class Worker:
    """Creates and owns one engine. A peer's identity is ``(job, index)``.

    ``look_up`` is given an identity and returns that peer's address, or after a short wait None.
    ``settings`` are UCX's, from ``worker_settings``. ``oversubscribed`` says that ranks outnumber
    cores.

    Over TCP it accepts the workers that have its ``key``, which is random unless given, and those
    whose keys it has learned. Over any network it accepts messages only from those that have its
    ``address``.
    """

    def __init__(self, look_up, settings, bint oversubscribed, double failure_seconds,
                 bytes key=None):
        cdef Engine* engine = <Engine*>calloc(1, sizeof(Engine))
        if engine == NULL or not (
                resize(&engine.receives, 16) and resize(&engine.unexpected, 16)
                and resize(&engine.control_handlers, 16)):
            raise MemoryError()
        self.engine = engine
        self.look_up = look_up
        self.identities = []
        self.blocked_waits = []
        engine.store_socket = engine.shm.wake_socket = -1
        engine.failure_seconds = failure_seconds
        make_empty(&engine.deferred_peers)
        make_empty(&engine.shm.segments)
        make_empty(&engine.shm.polled)
        make_empty(&engine.hooks)
        make_empty(&engine.mappings)
        make_empty(&engine.held)
        make_empty(&engine.finished)
        make_empty(&engine.sleepers)
        engine.oversubscribed = oversubscribed
        if allows_network(settings.get("TLS")):
            engine.secret.low, engine.secret.high = struct.unpack("QQ", os.urandom(SECRET_BYTES))
            engine.password = password_of(engine.secret)
        engine.allows_sysv = allows(config.given("TLS"), "sysv")
        engine.shm.allows_single_copy = allows(config.given("TLS"), "cma")
        engine.shm.allows_cuda_ipc = allows(config.given("TLS"), "cuda_ipc")
        engine.tcp_fragment = int(settings.get("TCP_TX_SEG_SIZE", 0)) - SEGMENT_OVERHEAD
        engine.shm_fragment = int(settings.get("MM_SEG_SIZE", 0)) - SEGMENT_OVERHEAD
        limit_rc_fragment(worker_settings.rc_segment_size() - SEGMENT_OVERHEAD)
        if worker_settings.wants_rma(settings):
            workers_with_rma.add(self)
        engine.progress_thread_parked = True
        engine.progress_thread_fd = eventfd(0, EFD_CLOEXEC | EFD_NONBLOCK)
        engine.watchdog_fd = eventfd(0, EFD_CLOEXEC | EFD_NONBLOCK)
        engine.event_fd = epoll_create1(EPOLL_CLOEXEC)
        if min(engine.progress_thread_fd, engine.watchdog_fd, engine.event_fd) < 0:
            raise ConfigError("this process has no file descriptor left; raise `ulimit -n`")
        with loader.defaults_applied(settings):  # which also keeps other workers waiting
            guard_descriptors()
            try:
                if allows(settings.get("TLS"), "tcp"):
                    begin_listening(engine, key or os.urandom(16))
                start_catching_log()
                self.open()
            except TransportError as error:
                reason = stop_catching_log().decode(errors="replace")
                destroy(engine)
                given = " ".join(f"{k}={v}" for k, v in os.environ.items() if k[:4] == "UCX_")
                text = f"{error}{reason and '; '}{reason}"
                text += given and f"; the environment has {given}"
                if allows_shared_memory(settings.get("TLS")) and (
                        "memory" in text or "shm" in text):
                    text += ". Make room in /dev/shm, or in System V shared memory (`ipcs -m`)."
                raise ConfigError(text) from None
            finally:
                end_listening()
            stop_catching_log()
            register_engine(engine)

    cdef int open(self) except -1:
        """Create the UCX context and worker, and install the message handlers."""
        cdef Engine* engine = self.engine
        cdef ucp.ucp_config_t* settings
        cdef ucp.ucp_params_t params
        cdef ucp.ucp_worker_params_t worker_params
        cdef ucp.ucp_worker_attr_t attributes
        check(ucp.ucp_config_read(NULL, NULL, &settings), "read its settings")
        params.field_mask = ucp.UCP_PARAM_FIELD_FEATURES
        # Only with TAG does UCX insist on transports that can wake a sleeper.
        params.features = ucp.UCP_FEATURE_AM | ucp.UCP_FEATURE_TAG | ucp.UCP_FEATURE_WAKEUP
        if self.has_rma:
            params.features |= ucp.UCP_FEATURE_RMA
        # With the headers' version instead, an older UCX would warn on every rank.
        major, minor = loader.OLDEST_VERSION
        cdef ucp.ucs_status_t status = ucp_init_version(
            major, minor, &params, settings, &engine.context)
        ucp.ucp_config_release(settings)
        check(status, "start")
        find_devices(engine)

        worker_params.field_mask = (
            ucp.UCP_WORKER_PARAM_FIELD_THREAD_MODE | ucp.UCP_WORKER_PARAM_FIELD_EVENT_FD)
        worker_params.event_fd = engine.event_fd
        worker_params.thread_mode = ucp.UCS_THREAD_MODE_SERIALIZED
        check(ucp.ucp_worker_create(engine.context, &worker_params, &engine.worker),
              "create a worker")
        attributes.field_mask = (
            ucp.UCP_WORKER_ATTR_FIELD_ADDRESS | ucp.UCP_WORKER_ATTR_FIELD_MAX_AM_HEADER)
        check(ucp.ucp_worker_query(engine.worker, &attributes), "give the worker's address")
        engine.address = attributes.address
        engine.address_length = attributes.address_length
        # What fits one segment of every transport.
        engine.fragment = attributes.max_am_header - PASSWORD_BYTES
        create_strided_datatype(engine)
        install_message_handlers(engine)
        install_rendezvous_handlers(engine)
        install_pipelines(engine)
        return install_control_handler(engine)

    def __dealloc__(self):
        cdef Engine* engine = self.engine
        cdef int peer_index
        if engine == NULL or engine.worker != NULL or engine.inherited:
            return  # the exit handler still needs all of it
        for peer_index in range(engine.peer_count):
            free(engine.peers[peer_index].detached_header)
            free(engine.peers[peer_index])
        forget_keys(engine)
        free(engine.peers)
        free(engine.receives.buckets)
        free(engine.unexpected.buckets)
        free(engine.control_handlers.buckets)
        close(engine.progress_thread_fd)
        close(engine.watchdog_fd)
        close(engine.event_fd)

    @property
    def address(self):
        """What another worker needs in order to connect. It contains this one's secret and key."""
        cdef bytes secret = (<char*>&self.engine.secret)[:SECRET_BYTES]
        return with_key(
            self.engine, secret + (<char*>self.engine.address)[:self.engine.address_length])

    def learn_key(self, bytes address):
        """Accept connections from the worker with this address, and return it without its key."""
        return take_key(self.engine, address)

    @property
    def has_rma(self):
        """Whether UCX's put and get are enabled."""
        return self in workers_with_rma

    @property
    def watchdog_fd(self):
        """An eventfd that wakes the watchdog thread, for a blocked wait or a state dump."""
        return self.engine.watchdog_fd

    @property
    def store_lost(self):
        return bool(self.engine.store_lost)

    def add_job(self, job, int size, int our_peer_index):
        """Add a job's ranks as peers, our own job first. They know us by ``our_peer_index``."""
        cdef Engine* engine = self.engine
        cdef int first = engine.peer_count
        cdef Peer* peer
        cdef int64_t credit = credit_among(max(size, self.job_size))
        lock(engine)
        cdef Peer** peers = <Peer**>realloc(engine.peers, (first + size) * sizeof(Peer*))
        if peers != NULL:
            engine.peers = peers
        while peers != NULL and engine.peer_count < first + size:
            peer = <Peer*>calloc(1, sizeof(Peer))
            if peer == NULL:
                break
            peer.engine = engine
            peer.peer_index = engine.peer_count
            peer.our_peer_index = our_peer_index
            peer.credit = peer.full_credit = credit
            make_empty(&peer.rendezvous)
            peers[peer.peer_index] = peer
            engine.peer_count += 1
        unlock(engine)
        if engine.peer_count < first + size:
            raise MemoryError()
        if first == 0:
            engine.own_peer = peers[our_peer_index]
            strcpy(engine.own_peer.transport, "self")
            self.job_size = size
        self.identities += [(job, index) for index in range(size)]

    def introduce(self, int peer_index, int our_peer_index):
        """Set our index in one peer's table, where it differs among the ranks of its job."""
        if not 0 <= peer_index < self.engine.peer_count:
            raise IndexError(f"there is no slot {peer_index}")
        lock(self.engine)
        self.engine.peers[peer_index].our_peer_index = our_peer_index
        unlock(self.engine)

    def open_inboxes(self, peer_indices):
        """Make a ring for each of these peers to write to, unless it has one. False on failure.

        They must be processes that can share memory with this one.
        """
        cdef Engine* engine = self.engine
        cdef bytes random = os.urandom(24)
        cdef bytes indices = struct.pack(f"{len(peer_indices)}i", *peer_indices)
        cdef int* lacking = <int*>calloc(len(peer_indices) + 1, sizeof(int))
        cdef int listed = len(peer_indices), count = 0, index
        cdef Peer* peer
        if lacking == NULL:
            return False
        lock(engine)
        for index in range(0 if engine.leaving else listed):
            peer = engine.peers[(<const int*><const char*>indices)[index]]
            if peer.shm == NULL and not (peer.is_connected or peer.broken):
                lacking[count] = peer.peer_index
                count += 1
        cdef bint opened = count == 0 or open_shm_endpoints(
            engine, lacking, count, <const uint64_t*><const char*>random)
        unlock_after_change(engine)
        free(lacking)
        return opened

    def inbox_address(self, int peer_index):
        """Return what to put before ``address`` for a peer with an inbox; otherwise nothing.

        It serves all peers whose inboxes were opened together.
        """
        cdef InboxAddress address
        lock(self.engine)
        cdef ShmEndpoint* shm = <ShmEndpoint*>self.engine.peers[peer_index].shm
        if shm != NULL:
            address = shm.own_segment.address
        unlock(self.engine)
        return b"" if shm == NULL else INBOXES_MARK + (<char*>&address)[:sizeof(address)]

    def connect(self, int peer_index, bytes address):
        """Connect to a peer that has this address, and return whether that is by a ring."""
        cdef InboxAddress inboxes
        memset(&inboxes, 0, sizeof(inboxes))
        if address.startswith(INBOXES_MARK):
            memcpy(&inboxes, <const char*>address + len(INBOXES_MARK), sizeof(inboxes))
            address = address[len(INBOXES_MARK) + sizeof(inboxes):]
        address = take_key(self.engine, address)
        cdef const char* raw = address
        cdef Peer* peer
        with nogil:
            lock(self.engine)
            peer = self.engine.peers[peer_index]
            if not self.engine.leaving:
                connect(peer, raw, &inboxes)
            unlock_after_change(self.engine)
        return bool(peer.sends_by_ring)

    def limit_tracing(self):
        """Under Yama, let only the processes below our parent trace this one, as single copies do.

        UCX allows it to every process as it starts.
        """
        prctl(PR_SET_PTRACER, getppid() if self.engine.shm.allows_single_copy else 0, 0, 0, 0)

    def record_oversubscription(self):
        """Record that, with the ranks of another job, the host is now oversubscribed."""
        self.engine.oversubscribed = True

    def monitor_neighbors(self, int listener, dict lines):
        """Start monitoring the liveness sockets to this host's ranks, or to another job's."""
        monitor_peers(self.engine, listener, lines)

    def watch_store(self, int line):
        """Take over the connection on which the store reports ranks that leave or fail."""
        monitor_store(self.engine, line)

    cdef int reach(self, Peer* peer) except -1:
        """Look up a peer's address and connect to it, waiting until it has published one."""
        cdef bytes address = None
        while address is None:
            if peer.broken:
                return 0
            if self.engine.store_lost:
                raise TransportError(
                    f"cannot look up rank {peer.peer_index}: the connection to the job's store "
                    "is lost")
            address = self.look_up(self.identities[peer.peer_index])
        if not secure_free_descriptors():
            raise ConfigError(
                f"cannot connect to rank {self.identities[peer.peer_index][1]}: this process has "
                f"used up its {os.sysconf('SC_OPEN_MAX')} file descriptors; raise `ulimit -n`")
        self.connect(peer.peer_index, address)
        return require_open(self)

    cdef int refuse_use(self) except -1:
        """Raise the error for a call after the rank has left, or in a forked child."""
        if self.engine.inherited:
            raise ClosedError(
                "this communicator belongs to the parent process, and a forked child cannot use "
                "it; have the child hand its results to the parent")
        raise ClosedError("this rank has left its job")

    def traffic(self):
        """Return the counters of endpoints, messages and bytes sent, for each transport."""
        cdef Peer* peer
        cdef int peer_index
        counts = Counter()
        for peer_index in range(self.engine.peer_count):
            peer = self.engine.peers[peer_index]
            name = (<char*>peer.transport).decode()
            counts[f"endpoints.{name}"] += peer.is_connected
            counts[f"messages.{name}"] += peer.messages_sent
            counts[f"bytes.{name}"] += peer.bytes_sent
            counts["shm.rings"] += peer.sends_by_ring
        counts["shm.bytes_read"] = self.engine.shm.bytes_read
        counts["shm.bytes_written"] = self.engine.shm.bytes_written
        counts["cuda.direct_bytes"] = self.engine.device_bytes_sent
        driver = sys.modules.get("ucomm.core.cuda.driver")
        if driver is not None:
            counts.update(driver.counters())
        return dict(+counts)

    cdef int wake_progress_thread(self, collect) except -1:
        """Start or wake the progress thread, which calls ``collect(self)`` between its rounds."""
        lock(self.engine)
        cdef bint parked = (
            self.engine.progress_thread_parked and not self.engine.progress_thread_stopping)
        self.engine.progress_thread_parked = False
        unlock(self.engine)
        if parked and not self.progress_thread_started:
            self.progress_thread_started = True
            start_progress_thread(self, collect)
        elif parked:
            eventfd_write(self.engine.progress_thread_fd, 1)
        return 0

    def _run_progress_thread(self, collect, claim):
        """The body of the progress thread.

        Only the thread that acquires ``claim`` does the work.
        """
        cdef bint serving = claim.acquire(blocking=False)
        if serving:
            self.progress_thread = threading.current_thread()
        while serving:
            collect(self)
            with nogil:
                serving = serve(self.engine)

    def stop_progress_thread(self):
        """Stop the progress thread for good. Calls still work, since each makes progress itself."""
        self.engine.progress_thread_stopping = True
        if self.progress_thread_started and not self.engine.inherited:
            eventfd_write(self.engine.progress_thread_fd, 1)
            if self.progress_thread is not None:
                self.progress_thread.join()

    def leave_soon(self):
        """Leave the job on a background thread. The process's exit waits for it."""
        if not self.engine.inherited:
            start_thread("ucomm-leave", self.leave)

    def leave(self):
        """Deliver what was sent, disconnect from the peers, and release UCX."""
        self.stop_progress_thread()
        with nogil:
            leave(self.engine)


def can_share_memory():
    """Whether the user's settings allow shared memory, and others could attach some of ours."""
    cdef SegmentName name
    if not allows_shared_memory(config.given("TLS")):
        return False
    cdef void* made = create_segment(&name, TRIAL_SEGMENT, allows(config.given("TLS"), "sysv"))
    cdef void* attached = NULL if made == NULL else attach_segment(&name)
    detach_segment(made, name.nbytes)
    detach_segment(attached, name.nbytes)
    withdraw_name(&name)
    return attached != NULL


cdef void find_devices(Engine* engine) noexcept:
    """Find out whether UCX can move CUDA memory, and whether there is a CUDA driver.

    This creates no context, and needs none of the Python packages that device arrays do.
    """
    cdef ucp.ucp_context_attr_t attributes
    cdef void* driver = dlopen("libcuda.so.1", RTLD_LAZY)
    attributes.field_mask = ucp.UCP_ATTR_FIELD_MEMORY_TYPES
    if ucp.ucp_context_query(engine.context, &attributes) == ucp.UCS_OK:
        engine.moves_device_memory = attributes.memory_types >> ucp.UCS_MEMORY_TYPE_CUDA & 1
    if driver != NULL:
        (<void**>&engine.current_device)[0] = dlsym(driver, "cuCtxGetDevice")


cdef int start_progress_thread(Worker worker, collect) except -1:
    """Start the progress thread.

    An interrupted start is repeated, since it may not have made a thread. If it has, there are two,
    and the first to run takes the job.
    """
    arguments = collect, threading.Lock()
    thread = despite_interrupt(
        lambda: start_thread("ucomm-progress", worker._run_progress_thread, arguments))
    if worker.progress_thread is None:
        worker.progress_thread = thread
    return 0


cdef object start_thread(name, target, tuple args=()):
    """Start a daemon thread and return it; None if Python is shutting down."""
    thread = threading.Thread(name=name, target=target, args=args, daemon=True)
    try:
        thread.start()
    except RuntimeError:
        return None  # Python is shutting down, and the exit handler does the rest
    return thread
