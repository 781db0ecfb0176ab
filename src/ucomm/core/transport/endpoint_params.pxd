# Creates a UCX endpoint, for both ranks and remote keys.

from libc.string cimport memset

from ucomm.core.ucx cimport ucp


cdef inline bint create_endpoint(
        ucp.ucp_worker_h worker, const void* address, ucp.ucp_ep_h* endpoint,
        void (*on_error)(void*, ucp.ucp_ep_h, ucp.ucs_status_t) noexcept nogil,
        void* argument) noexcept nogil:
    """Create an endpoint that reports its peer's failure. False, and NULL, if UCX cannot."""
    cdef ucp.ucp_ep_params_t params
    memset(&params, 0, sizeof(params))
    params.field_mask = (
        ucp.UCP_EP_PARAM_FIELD_REMOTE_ADDRESS | ucp.UCP_EP_PARAM_FIELD_ERR_HANDLING_MODE
        | ucp.UCP_EP_PARAM_FIELD_ERR_HANDLER)
    params.address = <const ucp.ucp_address_t*>address
    params.err_mode = ucp.UCP_ERR_HANDLING_MODE_PEER
    params.err_handler.cb = on_error
    params.err_handler.arg = argument
    if ucp.ucp_ep_create(worker, &params, endpoint) != ucp.UCS_OK:
        endpoint[0] = NULL
    return endpoint[0] != NULL
