"""Queries UCX for its version, settings and resources."""

from libc.stdio cimport FILE, fclose
from libc.stdlib cimport free

from ucomm.core.transport.engine cimport lock, unlock
from ucomm.core.transport.ucx_endpoint cimport start_catching_log, stop_catching_log
from ucomm.core.ucx cimport ucp
from ucomm.core.worker.worker cimport Worker, require_open

from ucomm.errors import ConfigError


cdef extern from "<stdio.h>":
    FILE* open_memstream(char** text, size_t* length)

cdef extern from "<ucp/api/ucp.h>":
    enum:
        UCS_CONFIG_PRINT_CONFIG
    void ucp_config_print(const ucp.ucp_config_t* config, FILE* stream, char* title, int flags)
    void ucp_context_print_info(ucp.ucp_context_h context, FILE* stream)
    void ucp_worker_print_info(ucp.ucp_worker_h worker, FILE* stream)


cdef class MemStream:
    """A C stream in memory, to capture what UCX prints."""

    cdef FILE* stream
    cdef char* text
    cdef size_t length

    def __cinit__(self):
        self.stream = open_memstream(&self.text, &self.length)
        if self.stream == NULL:
            raise MemoryError()

    def __dealloc__(self):
        if self.stream != NULL:
            fclose(self.stream)
        free(self.text)

    cdef str read(self):
        fclose(self.stream)
        self.stream = NULL
        return self.text[:self.length].decode(errors="replace")


cdef ucp.ucp_config_t* read_config() except NULL:
    cdef ucp.ucp_config_t* config
    start_catching_log()
    cdef ucp.ucs_status_t status = ucp.ucp_config_read(NULL, NULL, &config)
    reason = stop_catching_log().decode(errors="replace")
    if status != ucp.UCS_OK:
        raise ConfigError(f"UCX could not read its settings: {reason}")
    return config


def version():
    cdef unsigned major, minor, release
    ucp.ucp_get_version(&major, &minor, &release)
    return major, minor, release


def current_settings():
    """Return the settings of UCX's protocol layer, as the environment has them now."""
    cdef MemStream output = MemStream()
    cdef ucp.ucp_config_t* config = read_config()
    ucp_config_print(config, output.stream, NULL, UCS_CONFIG_PRINT_CONFIG)
    ucp.ucp_config_release(config)
    lines = [line.partition("=") for line in output.read().splitlines()]
    return {name[4:]: value for name, _, value in lines if name.startswith("UCX_")}


def option_error(str name, str value):
    """Return why UCX refuses a setting, or None. A process-wide setting also takes effect."""
    cdef bytes raw_name = name.encode(), raw_value = value.encode()
    cdef ucp.ucp_config_t* config = read_config()
    start_catching_log()
    cdef ucp.ucs_status_t status = ucp.ucp_config_modify(config, raw_name, raw_value)
    reason = stop_catching_log().decode(errors="replace")
    ucp.ucp_config_release(config)
    return None if status == ucp.UCS_OK else reason or "this UCX has no such option to set"


def describe(Worker worker):
    """Return UCX's descriptions of the context and the worker, and if it moves device memory."""
    cdef MemStream context = MemStream(), own = MemStream()
    require_open(worker)
    lock(worker.engine)
    ucp_context_print_info(worker.engine.context, context.stream)
    ucp_worker_print_info(worker.engine.worker, own.stream)
    unlock(worker.engine)
    return context.read(), own.read(), bool(worker.engine.moves_device_memory)
