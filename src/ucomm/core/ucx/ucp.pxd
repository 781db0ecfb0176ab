# Declarations of the subset of UCX's UCP API that ucomm uses.

from libc.stdint cimport uint32_t, uint64_t

from ucomm.core.ucx.cuda_calls cimport device_requests, enter_ucx_cuda, leave_ucx_cuda


cdef extern from "<ucp/api/ucp.h>" nogil:
    ctypedef enum ucs_status_t:
        UCS_OK
        UCS_INPROGRESS
        UCS_ERR_NO_MEMORY
    const char* ucs_status_string(ucs_status_t status)
    bint UCS_PTR_IS_ERR(void* pointer)
    ucs_status_t UCS_PTR_STATUS(void* pointer)
    void ucp_get_version(unsigned* major, unsigned* minor, unsigned* release)

    ctypedef enum ucs_memory_type_t:
        UCS_MEMORY_TYPE_HOST
        UCS_MEMORY_TYPE_CUDA

    ctypedef struct ucp_config_t
    ctypedef struct ucp_address_t
    struct ucp_context
    struct ucp_worker
    struct ucp_ep
    struct ucp_mem
    struct ucp_rkey
    ctypedef ucp_context* ucp_context_h
    ctypedef ucp_worker* ucp_worker_h
    ctypedef ucp_ep* ucp_ep_h
    ctypedef ucp_mem* ucp_mem_h
    ctypedef ucp_rkey* ucp_rkey_h
    ctypedef uint64_t ucp_datatype_t

    # Context
    enum:
        UCP_ATTR_FIELD_MEMORY_TYPES
        UCP_PARAM_FIELD_FEATURES
        UCP_FEATURE_AM
        UCP_FEATURE_RMA
        UCP_FEATURE_TAG
        UCP_FEATURE_WAKEUP
    ctypedef struct ucp_params_t:
        uint64_t field_mask
        uint64_t features
    ctypedef struct ucp_context_attr_t:
        uint64_t field_mask
        uint64_t memory_types
    ucs_status_t ucp_context_query(ucp_context_h context, ucp_context_attr_t* attributes)
    ucs_status_t ucp_config_read(const char* prefix, const char* file, ucp_config_t** config)
    ucs_status_t ucp_config_modify(ucp_config_t* config, const char* name, const char* value)
    void ucp_config_release(ucp_config_t* config)
    ucs_status_t ucp_init(const ucp_params_t* params, ucp_config_t* config, ucp_context_h* context)
    void ucp_cleanup(ucp_context_h context)

    # Worker
    ctypedef enum ucs_thread_mode_t:
        UCS_THREAD_MODE_SERIALIZED
    enum:
        UCP_WORKER_PARAM_FIELD_THREAD_MODE
        UCP_WORKER_PARAM_FIELD_EVENT_FD
        UCP_WORKER_ATTR_FIELD_ADDRESS
        UCP_WORKER_ATTR_FIELD_MAX_AM_HEADER
    ctypedef struct ucp_worker_params_t:
        uint64_t field_mask
        ucs_thread_mode_t thread_mode
        int event_fd
    ctypedef struct ucp_worker_attr_t:
        uint64_t field_mask
        ucp_address_t* address
        size_t address_length
        size_t max_am_header
    ucs_status_t ucp_worker_create(
        ucp_context_h context, const ucp_worker_params_t* params, ucp_worker_h* worker)
    ucs_status_t ucp_worker_query(ucp_worker_h worker, ucp_worker_attr_t* attributes)
    void ucp_worker_release_address(ucp_worker_h worker, ucp_address_t* address)
    unsigned bare_progress "ucp_worker_progress"(ucp_worker_h worker)
    ucs_status_t bare_arm "ucp_worker_arm"(ucp_worker_h worker)
    void ucp_worker_destroy(ucp_worker_h worker)

    # Requests
    enum:
        UCP_OP_ATTR_FIELD_CALLBACK
        UCP_OP_ATTR_FIELD_DATATYPE
        UCP_OP_ATTR_FIELD_FLAGS
        UCP_OP_ATTR_FIELD_MEMH
        UCP_OP_ATTR_FIELD_MEMORY_TYPE
        UCP_OP_ATTR_FIELD_USER_DATA
        UCP_OP_ATTR_FLAG_FORCE_IMM_CMPL
    ctypedef union request_callback:
        void (*send)(void* request, ucs_status_t status, void* user_data) noexcept nogil
        void (*recv_am)(
            void* request, ucs_status_t status, size_t length, void* user_data) noexcept nogil
    ctypedef struct ucp_request_param_t:
        uint32_t op_attr_mask
        uint32_t flags
        request_callback cb
        ucp_datatype_t datatype
        void* user_data
        ucs_memory_type_t memory_type
        ucp_mem_h memh
    void ucp_request_free(void* request)

    # Endpoints
    ctypedef enum ucp_err_handling_mode_t:
        UCP_ERR_HANDLING_MODE_PEER
    enum:
        UCP_EP_PARAM_FIELD_REMOTE_ADDRESS
        UCP_EP_PARAM_FIELD_ERR_HANDLING_MODE
        UCP_EP_PARAM_FIELD_ERR_HANDLER
        UCP_EP_ATTR_FIELD_TRANSPORTS
        UCP_EP_CLOSE_FLAG_FORCE
    ctypedef struct ucp_err_handler_t:
        void (*cb)(void* arg, ucp_ep_h endpoint, ucs_status_t status) noexcept nogil
        void* arg
    ctypedef struct ucp_ep_params_t:
        uint64_t field_mask
        const ucp_address_t* address
        ucp_err_handling_mode_t err_mode
        ucp_err_handler_t err_handler
    ctypedef struct ucp_transport_entry_t:
        const char* transport_name
    ctypedef struct ucp_transports_t:
        ucp_transport_entry_t* entries
        unsigned num_entries
        size_t entry_size
    ctypedef struct ucp_ep_attr_t:
        uint64_t field_mask
        ucp_transports_t transports
    ucs_status_t ucp_ep_create(
        ucp_worker_h worker, const ucp_ep_params_t* params, ucp_ep_h* endpoint)
    ucs_status_t ucp_ep_query(ucp_ep_h endpoint, ucp_ep_attr_t* attributes)
    void* ucp_ep_close_nbx(ucp_ep_h endpoint, const ucp_request_param_t* param)

    # Active messages
    enum:
        UCP_AM_HANDLER_PARAM_FIELD_ID
        UCP_AM_HANDLER_PARAM_FIELD_CB
        UCP_AM_HANDLER_PARAM_FIELD_ARG
        UCP_AM_SEND_FLAG_EAGER
        UCP_AM_SEND_FLAG_RNDV
        UCP_AM_RECV_ATTR_FLAG_RNDV
    ctypedef struct ucp_am_recv_param_t:
        uint64_t recv_attr
    ctypedef ucs_status_t (*ucp_am_recv_callback_t)(
        void* arg, const void* header, size_t header_length, void* data, size_t length,
        const ucp_am_recv_param_t* param) noexcept nogil
    ctypedef struct ucp_am_handler_param_t:
        uint64_t field_mask
        unsigned id
        ucp_am_recv_callback_t cb
        void* arg
    ucs_status_t ucp_worker_set_am_recv_handler(
        ucp_worker_h worker, const ucp_am_handler_param_t* param)
    void* ucp_am_send_nbx(
        ucp_ep_h endpoint, unsigned id, const void* header, size_t header_length,
        const void* data, size_t count, const ucp_request_param_t* param)
    void* ucp_am_recv_data_nbx(
        ucp_worker_h worker, void* descriptor, void* data, size_t count,
        const ucp_request_param_t* param)
    void ucp_am_data_release(ucp_worker_h worker, void* descriptor)

    # Datatypes
    ctypedef struct ucp_generic_dt_ops_t:
        void* (*start_pack)(void* context, const void* buffer, size_t count) noexcept nogil
        void* (*start_unpack)(void* context, void* buffer, size_t count) noexcept nogil
        size_t (*packed_size)(void* state) noexcept nogil
        size_t (*pack)(void* state, size_t offset, void* target, size_t length) noexcept nogil
        ucs_status_t (*unpack)(
            void* state, size_t offset, const void* source, size_t length) noexcept nogil
        void (*finish)(void* state) noexcept nogil
    ucs_status_t ucp_dt_create_generic(
        const ucp_generic_dt_ops_t* ops, void* context, ucp_datatype_t* datatype)
    void ucp_dt_destroy(ucp_datatype_t datatype)

    # Mapped memory
    enum:
        UCP_MEM_MAP_PARAM_FIELD_ADDRESS
        UCP_MEM_MAP_PARAM_FIELD_LENGTH
        UCP_MEM_MAP_PARAM_FIELD_FLAGS
        UCP_MEM_MAP_PARAM_FIELD_MEMORY_TYPE
        UCP_MEM_MAP_ALLOCATE
        UCP_MEM_ATTR_FIELD_ADDRESS
    ctypedef struct ucp_mem_map_params_t:
        uint64_t field_mask
        void* address
        size_t length
        unsigned flags
        ucs_memory_type_t memory_type
    ctypedef struct ucp_mem_attr_t:
        uint64_t field_mask
        void* address
    ucs_status_t ucp_mem_map(
        ucp_context_h context, const ucp_mem_map_params_t* params, ucp_mem_h* memory)
    ucs_status_t ucp_mem_query(ucp_mem_h memory, ucp_mem_attr_t* attributes)
    ucs_status_t ucp_mem_unmap(ucp_context_h context, ucp_mem_h memory)
    ucs_status_t ucp_rkey_pack(
        ucp_context_h context, ucp_mem_h memory, void** packed, size_t* length)
    void ucp_rkey_buffer_release(void* packed)
    ucs_status_t ucp_ep_rkey_unpack(ucp_ep_h endpoint, const void* packed, ucp_rkey_h* key)
    ucs_status_t ucp_rkey_ptr(ucp_rkey_h key, uint64_t remote_address, void** pointer)
    void ucp_rkey_destroy(ucp_rkey_h key)

    # Remote memory access
    void* ucp_put_nbx(
        ucp_ep_h endpoint, const void* data, size_t count, uint64_t remote_address, ucp_rkey_h key,
        const ucp_request_param_t* param)
    void* ucp_get_nbx(
        ucp_ep_h endpoint, void* data, size_t count, uint64_t remote_address, ucp_rkey_h key,
        const ucp_request_param_t* param)
    void* ucp_ep_flush_nbx(ucp_ep_h endpoint, const ucp_request_param_t* param)


# UCX calls CUDA in these two while a request on device memory is pending, so they are wrapped.

cdef inline unsigned ucp_worker_progress(ucp_worker_h worker) noexcept nogil:
    if not device_requests:
        return bare_progress(worker)
    cdef int mode = enter_ucx_cuda()
    cdef unsigned count = bare_progress(worker)
    leave_ucx_cuda(mode)
    return count


cdef inline ucs_status_t ucp_worker_arm(ucp_worker_h worker) noexcept nogil:
    if not device_requests:
        return bare_arm(worker)
    cdef int mode = enter_ucx_cuda()
    cdef ucs_status_t status = bare_arm(worker)
    leave_ucx_cuda(mode)
    return status
