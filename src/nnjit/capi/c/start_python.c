/* If the process has no Python, start the interpreter that built this library, with its site-packages.
   cffi's own start-up reads the environment instead, and so misses a virtual environment. */

#include <dlfcn.h>

__attribute__((constructor)) static void start_python(void) {
    if (Py_IsInitialized()) return;

    /* Extension modules need Python's symbols in the global scope, even if this library was opened RTLD_LOCAL. */
    Dl_info python;
    if (dladdr((void*)Py_IsInitialized, &python)) dlopen(python.dli_fname, RTLD_NOW | RTLD_GLOBAL | RTLD_NOLOAD);

    /* Isolated: signal handlers, locale and streams are left unchanged, and PYTHON* variables are ignored. */
    PyPreConfig encoding;
    PyPreConfig_InitIsolatedConfig(&encoding);
    encoding.utf8_mode = 1;
    if (PyStatus_Exception(Py_PreInitialize(&encoding))) return;

    PyConfig config;
    PyConfig_InitIsolatedConfig(&config);
    config.isolated = 0;
    config.user_site_directory = 1;
    PyStatus status = PyConfig_SetBytesString(&config, &config.program_name, NNJIT_PYTHON);
    if (!PyStatus_Exception(status)) status = Py_InitializeFromConfig(&config);
    PyConfig_Clear(&config);
    if (!PyStatus_Exception(status)) PyEval_SaveThread();
}
