/* A UCX log handler that detects failures of UCX's own CUDA calls, which it reports nowhere
 * else. */
#ifndef UCOMM_UCX_CUDA_H
#define UCOMM_UCX_CUDA_H

#include <stdarg.h>
#include <stdio.h>
#include <string.h>
#include <ucs/debug/log_def.h>

/* While this is set, it gets this thread's CUDA errors, and they are not logged. */
static __thread void (*on_failed_call)(const char *call, const char *reason);
/* The driver's text for CUDA_ERROR_DEINITIALIZED, saved while the driver can still give it. */
static const char *shut_down_reason;
static int driver_has_shut_down;

static ucs_log_func_rc_t on_cuda_log(const char *file, unsigned line, const char *function,
                                     ucs_log_level_t level,
                                     const ucs_log_component_config_t *component,
                                     const char *format, va_list arguments)
{
    if (level > UCS_LOG_LEVEL_WARN || level == UCS_LOG_LEVEL_FATAL || !strstr(file, "cuda_")) {
        return UCS_LOG_FUNC_RC_CONTINUE;
    }
    if (strncmp(format, "%s", 2) == 0 && strstr(format, " failed: %s")) {
        char text[512];
        vsnprintf(text, sizeof text, format, arguments);
        const char *reason = strrchr(text, ':');
        reason = reason && reason[1] ? reason + 2 : "";
        /* The driver's exit handler may run before the one that releases UCX. */
        driver_has_shut_down |= strcmp(reason, "unrecognized error code 4") == 0 ||
                                (shut_down_reason && strcmp(reason, shut_down_reason) == 0);
        if (on_failed_call != NULL && level == UCS_LOG_LEVEL_ERROR) {
            text[strcspn(text, "( ")] = '\0';
            on_failed_call(text, reason);
            return UCS_LOG_FUNC_RC_STOP;
        }
    }
    return driver_has_shut_down ? UCS_LOG_FUNC_RC_STOP : UCS_LOG_FUNC_RC_CONTINUE;
}

static inline void install_cuda_log_reader(void)
{
    ucs_log_push_handler(on_cuda_log);
}

#endif
