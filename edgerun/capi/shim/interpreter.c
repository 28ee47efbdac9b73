/* Starts the interpreter that edgerun was installed with, or joins the running one. It is never finalised. */
#include <Python.h>

#include <dlfcn.h>
#include <signal.h>
#include <stdbool.h>
#include <string.h>
#include <unistd.h>

#include "installation.h"
#include "shim.h"

/* Looked up and not linked: a `python` with the interpreter built in must not get a second one beside it. */
#define PY(function) ((__typeof__(&function))dlsym(RTLD_DEFAULT, #function))

#define REBUILD "run `edgerun config` in edgerun's environment to build the library again"

static pthread_mutex_t attach_lock = PTHREAD_MUTEX_INITIALIZER;
static bool owned, start_failed;
static int (*is_initialized)(void);
static void (*bridge)(int what, edgerun_runtime *runtime);
static pthread_key_t thread_state_key;

static void drop_thread_state(void *state) {
    PY(PyEval_RestoreThread)(state);
    PY(PyThreadState_Clear)(state);
    PY(PyThreadState_DeleteCurrent)();
}

/* Otherwise every call from one of the host's threads would make a thread state and destroy it.
 * Not for a joined interpreter, which its owner may finalise before the thread ends. */
static void keep_thread_state(void) {
    static _Thread_local bool kept;
    if (kept || !owned) return;
    kept = true;
    if (PY(PyGILState_GetThisThreadState)()) return;
    PY(PyGILState_Ensure)();
    pthread_setspecific(thread_state_key, PY(PyEval_SaveThread)());
}

/* Isolated: PYTHONPATH, PYTHONHOME, the locale and the C streams are the host's, and are neither read nor changed. */
static PyStatus initialize(void) {
    PyPreConfig early;
    PY(PyPreConfig_InitIsolatedConfig)(&early);
    early.utf8_mode = 1;
    PyStatus status = PY(Py_PreInitialize)(&early);
    if (PY(PyStatus_Exception)(status)) return status;

    PyConfig config;
    PY(PyConfig_InitIsolatedConfig)(&config);
    config.isolated = 0; /* it would override the next line; the environment stays ignored */
    config.user_site_directory = INSTALLED_USER_SITE;
    /* From the executable, the interpreter finds its virtual environment and its standard library. */
    status = PY(PyConfig_SetBytesString)(&config, &config.executable, INSTALLED_EXECUTABLE);
    if (!PY(PyStatus_Exception)(status)) status = PY(Py_InitializeFromConfig)(&config);
    PY(PyConfig_Clear)(&config);
    return status;
}

/* edgerun may have been run from a checkout, which no environment lists. */
static void add_package_root(void) {
    PyObject *path = PY(PySys_GetObject)("path"), *root = PY(PyUnicode_DecodeFSDefault)(INSTALLED_PACKAGE_ROOT);
    if (path && root && PY(PySequence_Contains)(path, root) == 0) PY(PyList_Insert)(path, 0, root);
    PY(Py_DecRef)(root);
}

static edgerun_status start(void) {
    const char *version = PY(Py_GetVersion)();
    if (strncmp(version, INSTALLED_PYTHON ".", strlen(INSTALLED_PYTHON ".")))
        return fail(EDGERUN_ERROR_PYTHON, "this program is linked with Python %.*s, but edgerun is installed for %s",
                    (int)strcspn(version, " "), version, INSTALLED_PYTHON);
    if (access(INSTALLED_EXECUTABLE, F_OK))
        return fail(EDGERUN_ERROR_PYTHON, "%s is gone; " REBUILD, INSTALLED_EXECUTABLE);
    if (start_failed) return fail(EDGERUN_ERROR_PYTHON, "Python failed to start earlier in this process");
    if (pthread_key_create(&thread_state_key, drop_thread_state))
        return fail(EDGERUN_ERROR_INTERNAL, "the process has no thread-local key left");

    struct sigaction interrupt;
    sigaction(SIGINT, NULL, &interrupt);
    PyStatus status = initialize();
    start_failed = PY(PyStatus_Exception)(status);
    if (start_failed)
        return fail(EDGERUN_ERROR_PYTHON, "%s cannot start: %s", INSTALLED_EXECUTABLE,
                    status.err_msg ? status.err_msg : "it asked to exit");
    /* Whatever the configuration says, this module takes over an unhandled SIGINT when it is first imported. */
    PY(Py_DecRef)(PY(PyImport_ImportModule)("_signal"));
    if (interrupt.sa_handler == SIG_DFL) sigaction(SIGINT, &interrupt, NULL);
    add_package_root();
    PY(PyErr_Clear)();
    PY(PyEval_SaveThread)();
    owned = true;
    return EDGERUN_OK;
}

static edgerun_status fail_with_exception(void) {
    PyObject *type, *value, *traceback;
    PY(PyErr_Fetch)(&type, &value, &traceback);
    PyObject *text = PY(PyObject_Str)(value);
    const char *cause = text ? PY(PyUnicode_AsUTF8)(text) : NULL;
    fail(EDGERUN_ERROR_PYTHON, "%s cannot load edgerun: %s; " REBUILD,
         owned ? INSTALLED_EXECUTABLE : "the running interpreter", cause ? cause : "unknown cause");
    PyObject *held[] = {text, type, value, traceback};
    for (size_t i = 0; i < sizeof held / sizeof *held; i++) PY(Py_DecRef)(held[i]);
    PY(PyErr_Clear)();
    return EDGERUN_ERROR_PYTHON;
}

static edgerun_status connect_bridge(void) {
    keep_thread_state();
    PyGILState_STATE gil = PY(PyGILState_Ensure)();
    PyObject *module = PY(PyImport_ImportModule)("edgerun.capi.bridge"), *address = NULL;
    if (module)
        address = PY(PyObject_CallMethod)(module, "attach", "sKi", INSTALLED_SOURCE_DIGEST,
                                          (unsigned long long)(uintptr_t)emit_log, (int)owned);
    if (address) bridge = (__typeof__(bridge))PY(PyLong_AsVoidPtr)(address);
    edgerun_status status = bridge ? EDGERUN_OK : fail_with_exception();
    PY(Py_DecRef)(address);
    PY(Py_DecRef)(module);
    PY(PyGILState_Release)(gil);
    return status;
}

static edgerun_status attach(void) {
    /* Global, because extension modules such as NumPy's expect the process to hold the interpreter's symbols. */
    if (!PY(Py_IsInitialized) && !dlopen(INSTALLED_LIBPYTHON, RTLD_NOW | RTLD_GLOBAL))
        return fail(EDGERUN_ERROR_PYTHON, "%s; " REBUILD, dlerror());
    is_initialized = PY(Py_IsInitialized);
    edgerun_status status = is_initialized() ? EDGERUN_OK : start();
    return status ? status : connect_bridge();
}

edgerun_status attach_interpreter(void) {
    pthread_mutex_lock(&attach_lock);
    edgerun_status status = bridge ? EDGERUN_OK : attach();
    pthread_mutex_unlock(&attach_lock);
    return status;
}

edgerun_status perform(edgerun_runtime *runtime, operation what) {
    if (!is_initialized()) return fail(EDGERUN_ERROR_PYTHON, "the interpreter that edgerun joined has been finalised");
    keep_thread_state();
    runtime->error = error_buffer();
    /* It stands if a signal handler of a joined interpreter raises before the bridge can answer. */
    runtime->status = (edgerun_status)-1;
    bridge(what, runtime);
    return (int)runtime->status < 0 ? fail(EDGERUN_ERROR_INTERNAL, "the call was interrupted") : runtime->status;
}
