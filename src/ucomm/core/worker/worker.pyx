"""The Python owner of an engine: its UCX context and worker, its peers, and its progress thread."""

cimport cython
from libc.stdint cimport uint64_t
from libc.stdlib cimport calloc, free, realloc
from libc.string cimport memcpy, strcpy
from posix.dlfcn cimport RTLD_LAZY, dlopen, dlsym
from posix.unistd cimport close

from ucomm.core.fault.finalize cimport destroy, leave, register_engine
from ucomm.core.fault.peer_monitor cimport monitor_peers, monitor_store
from ucomm.core.p2p.connection cimport install_control_handler
from ucomm.core.p2p.device_pipeline cimport install_pipelines
from ucomm.core.p2p.matching cimport install_message_handlers
from ucomm.core.p2p.progress cimport serve
from ucomm.core.sys.interrupts cimport despite_interrupt
from ucomm.core.sys.list cimport make_empty, resize
from ucomm.core.sys.system cimport EFD_CLOEXEC, EFD_NONBLOCK, eventfd, eventfd_write
from ucomm.core.transport.admission cimport (
    begin_listening, end_listening, forget_keys, take_key, with_key)
from ucomm.core.transport.engine cimport Engine, Peer, RingPool, lock, unlock, unlock_after_change
from ucomm.core.transport.fifo_repair cimport set_fifos, start_quiesce_thread
from ucomm.core.transport.passwords cimport PASSWORD_BYTES, SECRET_BYTES, password_of
from ucomm.core.transport.protocol cimport EAGER_CREDIT
from ucomm.core.transport.shm_endpoint cimport install_setup_handler
from ucomm.core.transport.shm_rendezvous cimport install_rendezvous_handlers
from ucomm.core.transport.ucx_endpoint cimport (
    check, connect, create_strided_datatype, limit_rc_fragment, start_catching_log,
    stop_catching_log)
from ucomm.core.ucx cimport ucp
from ucomm.core.ucx.hooks cimport guard_descriptors, secure_free_descriptors

import hashlib
import os
import struct
import sys
import threading
from collections import Counter

from ucomm._util import proc_maps
from ucomm.core.sys.interrupts import WeakMembers
from ucomm.core.ucx import fifo_layout, loader, resource_limits, worker_settings
from ucomm.core.ucx.tls import allows, allows_network
from ucomm.errors import ClosedError, ConfigError, TransportError

cdef extern from "<ucp/api/ucp.h>" nogil:
    ucp.ucs_status_t ucp_init_version(
        unsigned major, unsigned minor, const ucp.ucp_params_t* params, ucp.ucp_config_t* config,
        ucp.ucp_context_h* context)

cdef enum:
    SEGMENT_OVERHEAD = 128  # bytes of a UCX segment taken by its own headers and our password
    SMALLEST_RING = 65536
    LARGEST_RING = 1048576
    RING_BUDGET = 4194304  # for all that a rank reads

cdef object workers_with_rma = WeakMembers()  # those created with UCP_FEATURE_RMA


@cython.final
cdef class Worker:
    """Creates and owns one engine. A peer's identity is ``(job, index)``.

    ``look_up`` is given an identity and returns that peer's address, or after a short wait None.
    ``settings`` are UCX's, from ``worker_settings``. ``oversubscribed`` says that ranks outnumber
    cores. With ``repairs_fifos`` it repairs its FIFOs after a peer has died while writing to them,
    which is pointless if it has only one such peer.

    Over TCP it accepts the workers that have its ``key``, which is random unless given, and those
    whose keys it has learned. Over any network it accepts messages only from those that have its
    ``address``.
    """

    def __init__(self, look_up, settings, bint oversubscribed, double failure_seconds,
                 bint repairs_fifos=False, bytes key=None):
        cdef Engine* engine = <Engine*>calloc(1, sizeof(Engine))
        if engine == NULL or not (
                resize(&engine.receives, 16) and resize(&engine.unexpected, 16)
                and resize(&engine.control_handlers, 16)):
            raise MemoryError()
        self.engine = engine
        self.look_up = look_up
        self.identities = []
        self.blocked_waits = []
        engine.store_socket = engine.quiesce_listener = -1
        engine.failure_seconds = failure_seconds
        make_empty(&engine.deferred_peers)
        make_empty(&engine.shm_endpoints)
        make_empty(&engine.hooks)
        make_empty(&engine.mappings)
        make_empty(&engine.held)
        make_empty(&engine.finished)
        make_empty(&engine.sleepers)
        engine.oversubscribed = oversubscribed
        if allows_network(settings.get("TLS")):
            engine.secret.low, engine.secret.high = struct.unpack("QQ", os.urandom(SECRET_BYTES))
            engine.password = password_of(engine.secret)
        engine.allows_sysv = allows(settings.get("TLS"), "sysv")
        engine.ring_pool.allows_single_copy = allows(settings.get("TLS"), "cma")
        engine.tcp_fragment = int(settings.get("TCP_TX_SEG_SIZE", 0)) - SEGMENT_OVERHEAD
        engine.shm_fragment = int(settings.get("MM_SEG_SIZE", 0)) - SEGMENT_OVERHEAD
        limit_rc_fragment(worker_settings.rc_segment_size() - SEGMENT_OVERHEAD)
        if worker_settings.wants_rma(settings):
            workers_with_rma.add(self)
        engine.progress_thread_parked = True
        engine.progress_thread_fd = eventfd(0, EFD_CLOEXEC | EFD_NONBLOCK)
        engine.watchdog_fd = eventfd(0, EFD_CLOEXEC | EFD_NONBLOCK)
        if engine.progress_thread_fd < 0 or engine.watchdog_fd < 0:
            raise ConfigError("this process has no file descriptor left; raise `ulimit -n`")
        with loader.defaults_applied(settings):  # which also keeps other workers waiting
            guard_descriptors()
            earlier = proc_maps.shared_segments() if repairs_fifos else None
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
                if "memory" in text or "shm" in text:
                    text += f". {resource_limits.shared_memory_remedy(1)}"
                raise ConfigError(text) from None
            finally:
                end_listening()
            stop_catching_log()
            register_engine(engine)
            if repairs_fifos:
                set_fifos(engine, fifo_layout.new_fifos(earlier))

    cdef int open(self) except -1:
        """Create the UCX context and worker, and install the message handlers."""
        cdef Engine* engine = self.engine
        cdef ucp.ucp_config_t* config
        cdef ucp.ucp_params_t params
        cdef ucp.ucp_worker_params_t worker_params
        cdef ucp.ucp_worker_attr_t attributes
        check(ucp.ucp_config_read(NULL, NULL, &config), "read its settings")
        params.field_mask = ucp.UCP_PARAM_FIELD_FEATURES
        # Only with TAG does UCX insist on transports that can wake a sleeper.
        params.features = ucp.UCP_FEATURE_AM | ucp.UCP_FEATURE_TAG | ucp.UCP_FEATURE_WAKEUP
        if self.has_rma:
            params.features |= ucp.UCP_FEATURE_RMA
        # With the headers' version instead, an older UCX would warn on every rank.
        major, minor = loader.OLDEST_VERSION
        cdef ucp.ucs_status_t status = ucp_init_version(
            major, minor, &params, config, &engine.context)
        ucp.ucp_config_release(config)
        check(status, "start")
        find_devices(engine)

        worker_params.field_mask = ucp.UCP_WORKER_PARAM_FIELD_THREAD_MODE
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
        check(ucp.ucp_worker_get_efd(engine.worker, &engine.event_fd), "set up wake-ups")
        create_strided_datatype(engine)
        install_message_handlers(engine)
        install_setup_handler(engine)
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
        free(engine.queues)
        free(engine.receives.buckets)
        free(engine.unexpected.buckets)
        free(engine.control_handlers.buckets)
        close(engine.progress_thread_fd)
        close(engine.watchdog_fd)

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
        cdef bytes quiesce_names = hashlib.shake_128(job.encode()).digest(size * sizeof(uint64_t))
        cdef const uint64_t* names = <const uint64_t*><const char*>quiesce_names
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
            peer.credit = EAGER_CREDIT
            memcpy(&peer.quiesce_name, &names[peer.peer_index - first], sizeof(uint64_t))
            make_empty(&peer.rendezvous)
            peers[peer.peer_index] = peer
            engine.peer_count += 1
        unlock(engine)
        if engine.peer_count < first + size:
            raise MemoryError()
        if first == 0:
            engine.own_peer = peers[our_peer_index]
            strcpy(engine.own_peer.transport, "self")
            if engine.queues != NULL:  # it repairs its FIFOs, and so do its peers
                start_quiesce_thread(engine, engine.own_peer.quiesce_name)
        self.identities += [(job, index) for index in range(size)]

    def introduce(self, int peer_index, int our_peer_index):
        """Set our index in one peer's table, where it differs among the ranks of its job."""
        if not 0 <= peer_index < self.engine.peer_count:
            raise IndexError(f"there is no slot {peer_index}")
        lock(self.engine)
        self.engine.peers[peer_index].our_peer_index = our_peer_index
        unlock(self.engine)

    def use_rings(self, int local_peers):
        """Offer a ring to each peer that connects through shared memory from now on.

        The more of those are expected, the smaller each ring is.
        """
        cdef RingPool* pool = &self.engine.ring_pool
        pool.seed = int.from_bytes(os.urandom(8))
        pool.per_segment = max(local_peers, 1)
        pool.nbytes = LARGEST_RING
        while pool.nbytes > SMALLEST_RING and pool.nbytes * local_peers > RING_BUDGET:
            pool.nbytes //= 2

    def stop_fifo_repair(self):
        """Turn FIFO repair off, because some peer can write to them but cannot be quiesced."""
        lock(self.engine)
        self.engine.queue_count = 0
        unlock(self.engine)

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
        address = take_key(self.engine, address)
        cdef const char* raw = address
        with nogil:
            lock(self.engine)
            if not self.engine.leaving:
                connect(peer, raw)
            unlock_after_change(self.engine)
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
            counts[f"endpoints.{name}"] += peer.endpoint != NULL
            counts[f"messages.{name}"] += peer.messages_sent
            counts[f"bytes.{name}"] += peer.bytes_sent
            counts["shm.rings"] += peer.sends_by_ring
        counts["shm.bytes_read"] = self.engine.ring_pool.bytes_read
        counts["shm.bytes_written"] = self.engine.ring_pool.bytes_written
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
