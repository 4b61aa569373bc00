/* The CPU's kernels on x86-64, as a Python module. They know addresses, not tensors: native.py's callers check them. */

#include <Python.h>
#include <cpuid.h>
#include <stdlib.h>
#include <sys/syscall.h>
#include <unistd.h>

#include "jobs.h"

enum { MOST_FIELDS = 48 };

/* The threads are torch's own, through its OpenMP's GOMP_parallel. A second pool would fight them for the cores. */
typedef void Parallel(void (*work)(void *), void *team, unsigned threads, unsigned flags);

typedef struct {
    char *start;
    long bytes;
} Memory;

typedef struct {
    const Kernel *kernel;
    union { long whole; double real; } job[MOST_FIELDS];
    long parts, scratch_bytes;
    Memory scratch;
    Tasks *tasks; /* after the parts' scratch */
    atomic_long next_part;
} Team;

/* Kept between calls, so that it stays in the processor's cache. The interpreter's lock guards it. */
static Memory spare;

static void take_parts(void *argument) {
    Team *team = argument;
    for (long index; (index = team->next_part++) < team->parts;)
        team->kernel->work(
            team->job, (Part){index, team->parts, team->scratch.start + index * team->scratch_bytes, team->tasks});
}

static int borrow_scratch(Team *team) {
    const long bytes = team->kernel->scratch_bytes ? team->kernel->scratch_bytes(team->job) : 0;
    team->scratch_bytes = (bytes / LINE_BYTES + 1) * LINE_BYTES;
    team->scratch = spare, spare = (Memory){0};
    const long needed = team->parts * (team->scratch_bytes + sizeof(Tasks));
    if (team->scratch.bytes < needed) {
        free(team->scratch.start);
        team->scratch = (Memory){aligned_alloc(LINE_BYTES, needed), needed};
    }
    if (!team->scratch.start) return 0;
    team->tasks = (Tasks *)(team->scratch.start + team->parts * team->scratch_bytes);
    for (long index = 0; index < team->parts; index++) atomic_init(&team->tasks[index].next, 0);
    return 1;
}

/* run(kernel, parallel, parts, *fields) */
static PyObject *run(PyObject *module, PyObject *const *arguments, Py_ssize_t count) {
    Team team = {0};
    if (count < 3) return PyErr_Format(PyExc_TypeError, "run takes a kernel, a way to start threads and their number");
    team.kernel = PyLong_AsVoidPtr(arguments[0]);
    Parallel *parallel = PyLong_AsVoidPtr(arguments[1]);
    team.parts = PyLong_AsLong(arguments[2]);
    if (PyErr_Occurred()) return NULL;
    if ((count - 3) * sizeof(long) != team.kernel->job_bytes || count - 3 > MOST_FIELDS)
        return PyErr_Format(PyExc_TypeError, "%s does not take %zd fields", team.kernel->name, count - 3);
    for (long field = 0; field < count - 3; field++) {
        PyObject *value = arguments[3 + field];
        if (PyLong_Check(value)) team.job[field].whole = PyLong_AsLong(value);
        else team.job[field].real = PyFloat_AsDouble(value);
    }
    if (PyErr_Occurred()) return NULL;
    if (!borrow_scratch(&team)) return PyErr_NoMemory();
    Py_BEGIN_ALLOW_THREADS
    /* Always the whole pool: for a smaller team, libgomp would end threads and later start them again. */
    if (team.parts > 1) parallel(take_parts, &team, 0, 0);
    else take_parts(&team);
    Py_END_ALLOW_THREADS
    free(spare.start);
    spare = team.scratch;
    Py_RETURN_NONE;
}

/* The attribute `name` gives each kernel's address by its name. It is empty if the processor can't run them. */
static int offer(PyObject *module, const char *name, const Kernel *kernels, int supported) {
    PyObject *table = PyDict_New();
    int failed = !table || PyModule_AddObjectRef(module, name, table);
    for (; supported && !failed && kernels->name; kernels++) {
        PyObject *address = PyLong_FromVoidPtr((void *)kernels);
        failed = !address || PyDict_SetItemString(table, kernels->name, address);
        Py_XDECREF(address);
    }
    Py_XDECREF(table);
    return failed;
}

/* Linux lets a process use AMX's registers only once it has asked. */
static int may_use_amx(void) {
    enum { HAS_AMX_BF16 = 1 << 22, REQUEST_PERMISSION = 0x1023, TILE_DATA = 18 };
    unsigned a, b, c, features;
    return __get_cpuid_count(7, 0, &a, &b, &c, &features) && features & HAS_AMX_BF16 &&
           !syscall(SYS_arch_prctl, REQUEST_PERMISSION, TILE_DATA);
}

static PyMethodDef methods[] = {{"run", (PyCFunction)(void (*)(void))run, METH_FASTCALL, NULL}, {0}};
static PyModuleDef definition = {PyModuleDef_HEAD_INIT, .m_name = "_kernels", .m_size = -1, .m_methods = methods};

PyMODINIT_FUNC PyInit__kernels(void) {
#define HAS __builtin_cpu_supports
    const int avx2 = HAS("avx2") && HAS("fma");
    const int avx512 = HAS("avx512f") && HAS("avx512bw") && HAS("avx512vl");
#if COMPILES_BF16
    const Kernel *bf16 = avx512 && HAS("avx512bf16") ? avx512_bf16 : NULL;
    const Kernel *amx = bf16 && may_use_amx() ? amx_bf16 : NULL;
#else
    const Kernel *bf16 = NULL, *amx = NULL;
#endif
    PyObject *module = PyModule_Create(&definition);
    if (module && (offer(module, "avx2_fp32", avx2_fp32, avx2) || offer(module, "avx2_bf16", avx2_bf16, avx2) ||
                   offer(module, "avx512_fp32", avx512_fp32, avx512) ||
                   offer(module, "avx512_bf16", bf16, bf16 != NULL) || offer(module, "amx_bf16", amx, amx != NULL)))
        Py_CLEAR(module);
    return module;
}
