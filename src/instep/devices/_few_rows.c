/* fp32 kernels for passes with one token a row, on x86-64. They know addresses, not tensors.
 *
 * With few rows a product is bound by reading the weights. BLAS first copies them into panels and then computes, so it
 * pays for both in turn. Here they are read in place, once, and the next ones are fetched while these are multiplied.
 */

#include <Python.h>
#include <math.h>
#include <stdatomic.h>
#include <stdlib.h>
#include <string.h>

enum {
    LINE_BYTES = 64,
    DEEPEST = 768, /* of a tile, so that its weights stay in the first cache */
    PANEL = 48,    /* columns: whole vectors, and whole tiles of every shape */
    WIDE = 6,      /* columns of a tile that has its rows in the lanes */
    UPRIGHT_FROM = 40, /* rows; fewer are bound by reading the weights either way */
    TALLEST = 64,
};

/* out[m, n] = sum over k of x[m, k] * weight[n, k] */
typedef struct {
    float *out;
    const float *x, *weight;
    long rows, columns, depth, out_stride, x_stride;
} Product;

typedef struct {
    const float *data;
    long head_stride, row_stride;
} Heads;

typedef struct {
    long position; /* of the row's new token */
    long origin;   /* a slot whose first `shared` tokens are the same as this row's */
    long shared;
} Place;

typedef struct {
    float *out; /* (rows, heads * group, width) */
    Heads query, key, value;
    float *keys, *values; /* (slots, heads, length, width) */
    const Place *places;
    float *scores; /* (threads, group, score_stride) */
    long rows, heads, group, width, length, window, score_stride;
    float scale, soft_cap;
} Attention;

#define INLINE static inline __attribute__((always_inline))
#define UNROLLED _Pragma("GCC unroll 32")

INLINE long least(long a, long b) { return a < b ? a : b; }

/* A tile's sums and inputs fill the vector registers. It is ROWS by COLUMNS, or TALL vectors of rows by WIDE. */
#define NAME(name) name##_16
#define TARGET __attribute__((target("avx512f")))
#define LANES 16
#define ROWS 4
#define COLUMNS 6
#define TALL 4
#define EVERY_SECOND(n) n, n + 2, n + 4, n + 6, n + 8, n + 10, n + 12, n + 14, \
    n + 16, n + 18, n + 20, n + 22, n + 24, n + 26, n + 28, n + 30
#include "_few_rows.h"

#define NAME(name) name##_8
#define TARGET __attribute__((target("avx2,fma")))
#define LANES 8
#define ROWS 3
#define COLUMNS 4
#define TALL 2
#define EVERY_SECOND(n) n, n + 2, n + 4, n + 6, n + 8, n + 10, n + 12, n + 14
#include "_few_rows.h"

/* The threads are torch's own, through its OpenMP's GOMP_parallel. A second pool would fight them for the cores. */
typedef void Parallel(void (*work)(void *), void *job, unsigned threads, unsigned flags);

typedef struct {
    long lanes, threads;
    Parallel *parallel;
    atomic_long next_thread, next_task;
    Product product;
    const float *bias;
    float *upright; /* x with its rows in the lanes, if that pays */
    long height;
    Attention attention;
} Job;

static void multiply_parts(void *argument) {
    Job *job = argument;
    long each = ((job->product.columns - 1) / job->threads / PANEL + 1) * PANEL, first;
    while ((first = each * job->next_task++) < job->product.columns) {
        Product part = job->product;
        part.out += first;
        part.weight += first * part.depth;
        part.columns = least(each, part.columns - first);
        Product panels = part, rest = part;
        panels.columns = job->upright ? part.columns / PANEL * PANEL : 0;
        rest.out += panels.columns, rest.weight += panels.columns * part.depth, rest.columns -= panels.columns;
        (job->lanes == 16 ? multiply_upright_16 : multiply_upright_8)(&panels, job->upright, job->height);
        (job->lanes == 16 ? multiply_16 : multiply_8)(&rest);
        for (long row = 0; job->bias && row < part.rows; row++)
            for (long column = 0; column < part.columns; column++)
                part.out[row * part.out_stride + column] += job->bias[first + column];
    }
}

/* Rows follow each other within a head, so a group finds its prompt's keys in the processor's cache. */
static void attend_heads(void *argument) {
    Job *job = argument;
    const Attention *a = &job->attention;
    float *scores = a->scores + job->next_thread++ * a->group * a->score_stride;
    for (long task; (task = job->next_task++) < a->heads * a->rows;)
        (job->lanes == 16 ? attend_16 : attend_8)(a, task % a->rows, task / a->rows, scores);
}

static PyObject *run(void (*work)(void *), Job *job) {
    Py_BEGIN_ALLOW_THREADS
    if (job->threads > 1) job->parallel(work, job, job->threads, 0);
    else work(job);
    Py_END_ALLOW_THREADS
    Py_RETURN_NONE;
}

static PyObject *linear(PyObject *module, PyObject *args) {
    Job job = {0};
    Product *p = &job.product;
    if (!PyArg_ParseTuple(args, "(llk)kkkklll", &job.lanes, &job.threads, &job.parallel, &p->out, &p->x, &p->weight,
                          &job.bias, &p->rows, &p->columns, &p->depth))
        return NULL;
    p->out_stride = p->columns, p->x_stride = p->depth;
    job.height = ((p->rows - 1) / job.lanes + 1) * job.lanes;
    if (p->rows >= UPRIGHT_FROM && job.height <= TALLEST && job.height - p->rows <= 8 && p->columns >= PANEL) {
        if (!(job.upright = aligned_alloc(LINE_BYTES, job.height * p->depth * sizeof(float)))) return PyErr_NoMemory();
        (job.lanes == 16 ? stand_up_16 : stand_up_8)(job.upright, job.height, p);
    }
    PyObject *result = run(multiply_parts, &job);
    free(job.upright);
    return result;
}

static PyObject *attend(PyObject *module, PyObject *args) {
    Job job = {0};
    Attention *a = &job.attention;
    if (!PyArg_ParseTuple(args, "(llk)k(kll)(kll)(kll)kkkklllllllff", &job.lanes, &job.threads, &job.parallel, &a->out,
                          &a->query.data, &a->query.head_stride, &a->query.row_stride, &a->key.data,
                          &a->key.head_stride, &a->key.row_stride, &a->value.data, &a->value.head_stride,
                          &a->value.row_stride, &a->keys, &a->values, &a->places, &a->scores, &a->score_stride,
                          &a->rows, &a->heads, &a->group, &a->width, &a->length, &a->window, &a->scale, &a->soft_cap))
        return NULL;
    return run(attend_heads, &job);
}

static PyObject *rms_norm(PyObject *module, PyObject *args) {
    long lanes, rows, width;
    float *out, *x, *weight, epsilon;
    if (!PyArg_ParseTuple(args, "lkkkllf", &lanes, &out, &x, &weight, &rows, &width, &epsilon)) return NULL;
    for (long row = 0; row < rows; row++)
        (lanes == 16 ? normalize_16 : normalize_8)(out + row * width, x + row * width, weight, width, epsilon);
    Py_RETURN_NONE;
}

static PyObject *rotate(PyObject *module, PyObject *args) {
    long lanes, heads, rows, width;
    float *out, *cosines, *sines;
    Heads x;
    if (!PyArg_ParseTuple(args, "lk(kll)kklll", &lanes, &out, &x.data, &x.head_stride, &x.row_stride, &cosines, &sines,
                          &heads, &rows, &width))
        return NULL;
    for (long row = 0; row < rows; row++)
        for (long head = 0; head < heads; head++)
            (lanes == 16 ? turn_16 : turn_8)(out + (head * rows + row) * width,
                                             x.data + head * x.head_stride + row * x.row_stride, cosines + row * width,
                                             sines + row * width, width / 2);
    Py_RETURN_NONE;
}

static PyMethodDef methods[] = {
    {"linear", linear, METH_VARARGS, NULL},
    {"attend", attend, METH_VARARGS, NULL},
    {"rms_norm", rms_norm, METH_VARARGS, NULL},
    {"rotate", rotate, METH_VARARGS, NULL},
    {0},
};
static PyModuleDef definition = {PyModuleDef_HEAD_INIT, .m_name = "_few_rows", .m_size = -1, .m_methods = methods};

PyMODINIT_FUNC PyInit__few_rows(void) {
    long lanes = __builtin_cpu_supports("avx2") && __builtin_cpu_supports("fma") ? 8 : 0;
    PyObject *module = PyModule_Create(&definition);
    if (module && PyModule_AddIntConstant(module, "LANES", __builtin_cpu_supports("avx512f") ? 16 : lanes))
        Py_CLEAR(module);
    return module;
}
