/* Error text, the log callback and the version. None of these needs the interpreter. */
#include <stdarg.h>
#include <stdio.h>

#include "installation.h"
#include "shim.h"

static _Thread_local char last_error[ERROR_BYTES];

static pthread_mutex_t log_lock = PTHREAD_RECURSIVE_MUTEX_INITIALIZER_NP;
static edgerun_log_callback log_callback;
static void *log_user;

char *error_buffer(void) { return last_error; }

edgerun_status fail(edgerun_status status, const char *format, ...) {
    va_list arguments;
    va_start(arguments, format);
    vsnprintf(last_error, sizeof last_error, format, arguments);
    va_end(arguments);
    return status;
}

void emit_log(int level, const char *message) {
    pthread_mutex_lock(&log_lock);
    if (log_callback) log_callback((edgerun_log_level)level, message, log_user);
    pthread_mutex_unlock(&log_lock);
}

void edgerun_set_log_callback(edgerun_log_callback callback, void *user) {
    pthread_mutex_lock(&log_lock);
    log_callback = callback;
    log_user = user;
    pthread_mutex_unlock(&log_lock);
}

const char *edgerun_last_error(void) { return last_error; }

const char *edgerun_version(void) { return INSTALLED_VERSION; }
