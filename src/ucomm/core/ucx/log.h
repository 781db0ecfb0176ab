/* A UCX log handler that keeps errors which ucomm reports itself out of the program's output. */
#ifndef UCOMM_UCX_LOG_H
#define UCOMM_UCX_LOG_H

#include <stdarg.h>
#include <stdio.h>
#include <string.h>
#include <ucs/debug/log_def.h>

/* While this is set, the thread's first error goes to `caught_log`, and none is printed. */
static __thread int catching_log;
static __thread char caught_log[256];

/* Whether a message is about a failure to connect. UCX also connects in the background, when a
 * peer may have ended. The endpoint then fails, which is report enough. */
static int is_about_a_missing_peer(const char *format)
{
    static const char *const starts[] = {
        "tcp_ep %p: connection establishment for socket",
        "tcp_ep %p: reached maximum number of connection retries",
        "tcp_iface %p: connection establishment for socket",
        "connect(fd=",
        "mm ep failed to connect",
        "%s(file_name=",
        "shmat(",
    };
    for (size_t index = 0; index < sizeof starts / sizeof *starts; index++) {
        if (strncmp(format, starts[index], strlen(starts[index])) == 0) {
            return 1;
        }
    }
    return 0;
}

static ucs_log_func_rc_t on_log(const char *file, unsigned line, const char *function,
                                ucs_log_level_t level, const ucs_log_component_config_t *component,
                                const char *format, va_list arguments)
{
    if (level > UCS_LOG_LEVEL_ERROR) {
        return UCS_LOG_FUNC_RC_CONTINUE;
    }
    if (!catching_log) {
        int is_hidden =
            component->log_level <= UCS_LOG_LEVEL_WARN && is_about_a_missing_peer(format);
        return is_hidden ? UCS_LOG_FUNC_RC_STOP : UCS_LOG_FUNC_RC_CONTINUE;
    }
    if (!caught_log[0]) {
        vsnprintf(caught_log, sizeof caught_log, format, arguments);
    }
    return UCS_LOG_FUNC_RC_STOP;
}

static inline void install_log_catcher(void)
{
    ucs_log_push_handler(on_log);
}

static inline void start_catching_log(void)
{
    catching_log = 1;
    caught_log[0] = '\0';
}

/* Returns the first error caught, or an empty string. */
static inline const char *stop_catching_log(void)
{
    catching_log = 0;
    return caught_log;
}

#endif
