/* Collectives between the processes of one host, through memory that they all map. It knows addresses, not tensors.
 *
 * Ranks advance in steps. In a step a rank fills a slot of its own, publishes the step's number (release), waits until
 * every rank has published it (acquire), and reads the others' slots. A rank has two slots and uses them in turn: by
 * the time it refills one, it has seen all ranks in the step after, so none is still reading.
 *
 * The first step of a collective also carries a digest of the call. If the digests differ, every rank sees that in the
 * same step, and returns False before it has written to any of the caller's memory.
 */

#include <Python.h>
#include <linux/futex.h>
#include <stdalign.h>
#include <stdatomic.h>
#include <stdbool.h>
#include <sys/syscall.h>
#include <time.h>
#include <unistd.h>
#ifdef __SSE2__
#include <emmintrin.h>
#endif

#include "_reducers.h"

enum {
    SLOT_BYTES = 256 * 1024,  /* small enough to stay in cache between its writer and its readers */
    LINE_BYTES = 128,         /* a cache line, and its neighbour that gets fetched with it */
    SHORT_BYTES = 64 * 1024,  /* of all ranks together; below it, sharing the work isn't worth a second step */
    SLICE_NS = 100 * 1000000, /* between returns to Python while waiting */
    MOST_RANKS = 1024,
    CACHE_BYTES = 8 << 20,    /* roughly a rank's part of the last-level cache */
};

typedef struct {
    alignas(LINE_BYTES) _Atomic uint32_t step;
    uint64_t digests[2];
    alignas(LINE_BYTES) _Atomic uint32_t sleepers; /* ranks asleep on `step` */
    alignas(LINE_BYTES) char slots[2][SLOT_BYTES];
} Post;

typedef struct {
    PyObject_HEAD
    Py_buffer memory;
    Post *posts;
    int rank, size;
    long spin_ns;
    PyObject *on_wait;
    uint32_t step;
    /* The collective in progress: */
    PyThreadState *released; /* non-null while there is one */
    uint64_t digest;
    bool digest_sent;
    const char *sources[MOST_RANKS];
} Channel;

typedef enum { DONE, DISAGREED, RAISED } Outcome;

#define STEP(channel)                          \
    do {                                       \
        Outcome outcome = take_step(channel);  \
        if (outcome != DONE) return outcome;   \
    } while (0)

static size_t least(size_t a, size_t b) { return a < b ? a : b; }

/* How much of `total` lies in the window of `most` that starts at `start`. */
static size_t window(size_t total, size_t start, size_t most) { return start < total ? least(total - start, most) : 0; }

static void copy(char *to, const char *from, size_t bytes) {
    if (bytes) memcpy(to, from, bytes); /* an empty tensor's address is null */
}

/* Copy to `far` without reading its old contents into the cache, and in the same pass to `near` unless that is null. */
static inline void stream(char *far, char *near, const char *from, size_t bytes) {
    size_t done = 0;
#ifdef __SSE2__
    done = least(bytes, -(uintptr_t)far % sizeof(__m128i));
    copy(far, from, done);
    if (near) copy(near, from, done);
    for (; done + sizeof(__m128i) <= bytes; done += sizeof(__m128i)) {
        __m128i value = _mm_loadu_si128((const __m128i *)(from + done));
        if (near) _mm_storeu_si128((__m128i *)(near + done), value);
        _mm_stream_si128((__m128i *)(far + done), value);
    }
    _mm_sfence();
#endif
    copy(far + done, from + done, bytes - done);
    if (near) copy(near + done, from + done, bytes - done);
}

static int64_t now_ns(void) {
    struct timespec now;
    clock_gettime(CLOCK_MONOTONIC, &now);
    return now.tv_sec * INT64_C(1000000000) + now.tv_nsec;
}

static void relax(void) {
#if defined(__x86_64__) || defined(__i386__)
    __builtin_ia32_pause();
#elif defined(__aarch64__)
    __asm__ volatile("yield");
#endif
}

/* ---- Steps ---- */

static char *next_slot(Channel *self) { return self->posts[self->rank].slots[(self->step + 1) & 1]; }
static const char *slot_of(Channel *self, int rank) { return self->posts[rank].slots[self->step & 1]; }

/* A peer is one step behind, level, or one step ahead. */
static bool is_behind(Channel *self, int rank) {
    return atomic_load_explicit(&self->posts[rank].step, memory_order_acquire) == self->step - 1;
}

/* Run signal handlers, and let Python look for dead peers and count the time. Either may raise. */
static bool keep_waiting(Channel *self, int slices) {
    PyEval_RestoreThread(self->released);
    PyObject *result = PyErr_CheckSignals() ? NULL : PyObject_CallFunction(self->on_wait, "d", slices * 1e-9 * SLICE_NS);
    Py_XDECREF(result);
    PyEval_SaveThread();
    return result != NULL;
}

static bool wait_for_peers(Channel *self) {
    int64_t since = 0;
    int slices = 0;
    for (int rank = 0; rank < self->size; rank++) {
        Post *post = &self->posts[rank];
        while (is_behind(self, rank)) {
            int64_t now = now_ns();
            if (!since) since = now;
            if (!slices && now - since < self->spin_ns) {
                relax();
            } else if (now - since < SLICE_NS) {
                struct timespec rest = {0, SLICE_NS - (now - since)};
                atomic_fetch_add(&post->sleepers, 1);
                syscall(SYS_futex, &post->step, FUTEX_WAIT, self->step - 1, &rest, NULL, 0);
                atomic_fetch_sub(&post->sleepers, 1);
            } else {
                if (!keep_waiting(self, ++slices)) return false;
                since = now;
            }
        }
    }
    return true;
}

static Outcome take_step(Channel *self) {
    Post *own = &self->posts[self->rank];
    uint32_t step = ++self->step;
    if (!self->digest_sent) own->digests[step & 1] = self->digest;
    atomic_store_explicit(&own->step, step, memory_order_release);
    atomic_thread_fence(memory_order_seq_cst); /* a peer either sees the step or is seen to be asleep */
    if (atomic_load_explicit(&own->sleepers, memory_order_relaxed))
        syscall(SYS_futex, &own->step, FUTEX_WAKE, MOST_RANKS, NULL, NULL, 0);
    if (!wait_for_peers(self)) return RAISED;
    for (int rank = 0; rank < self->size && !self->digest_sent; rank++)
        if (self->posts[rank].digests[step & 1] != self->digest) return DISAGREED;
    self->digest_sent = true;
    return DONE;
}

/* ---- Collectives. Each takes at least one step, so that empty calls are compared too. ---- */

/* Bytes of a slot for each peer, where a rank sends each something different. */
static size_t compartment(Channel *self) { return SLOT_BYTES / self->size / LINE_BYTES * LINE_BYTES; }

/* Reduce, in rank order, `own` and what the peers left at `offset` in their slots. */
static void fold(Channel *self, const Reducer *reducer, char *out, const char *own, size_t offset, size_t bytes) {
    for (int rank = 0; rank < self->size; rank++)
        self->sources[rank] = rank == self->rank ? own : slot_of(self, rank) + offset;
    reducer->fold(out, self->sources, self->size, bytes / reducer->item_bytes);
}

static Outcome barrier(Channel *self, const uint64_t *Py_UNUSED(args)) { return take_step(self); }

static Outcome all_reduce(Channel *self, const uint64_t *args) {
    char *data = (char *)args[0];
    size_t bytes = args[1], done = 0;
    const Reducer *reducer = &REDUCERS[args[2]];
    if (bytes * self->size <= SHORT_BYTES) { /* Every rank reduces everything. */
        copy(next_slot(self), data, bytes);
        STEP(self);
        fold(self, reducer, data, data, 0, bytes);
        return DONE;
    }
    size_t share = least(compartment(self), (bytes / self->size / LINE_BYTES + 1) * LINE_BYTES);
    do { /* Every rank reduces its share, and then collects the others'. */
        char *chunk = data + done, *own = chunk + self->rank * share;
        size_t n = window(bytes, done, share * self->size), own_bytes = window(n, self->rank * share, share);
        for (int rank = 0; rank < self->size; rank++)
            if (rank != self->rank)
                copy(next_slot(self) + rank * share, chunk + rank * share, window(n, rank * share, share));
        STEP(self);
        fold(self, reducer, own, own, self->rank * share, own_bytes);
        copy(next_slot(self), own, own_bytes);
        STEP(self);
        for (int rank = 0; rank < self->size; rank++)
            if (rank != self->rank) copy(chunk + rank * share, slot_of(self, rank), window(n, rank * share, share));
    } while ((done += share * self->size) < bytes);
    return DONE;
}

static Outcome reduce_scatter(Channel *self, const uint64_t *args) {
    const char *in = (const char *)args[0];
    char *out = (char *)args[1];
    size_t bytes = args[2], share = compartment(self), done = 0;
    do {
        size_t n = window(bytes, done, share);
        for (int rank = 0; rank < self->size; rank++)
            if (rank != self->rank) copy(next_slot(self) + rank * share, in + rank * bytes + done, n);
        STEP(self);
        fold(self, &REDUCERS[args[3]], out + done, in + self->rank * bytes + done, self->rank * share, n);
    } while ((done += share) < bytes);
    return DONE;
}

static Outcome all_gather(Channel *self, const uint64_t *args) {
    const char *in = (const char *)args[0];
    size_t bytes = args[2], done = 0;
    char *out = (char *)args[1], *own = out + self->rank * bytes;
    /* Writing the result is the limit. As it outgrows the cache, first this rank's part goes past it and then all. */
    bool large = bytes * self->size >= CACHE_BYTES, stream_all = bytes * self->size >= 2 * CACHE_BYTES;
    bool stream_own = large && own != in;
    if (large) STEP(self); /* Agree before writing. Ranks that gather in place take this step too. */
    do {
        size_t n = window(bytes, done, SLOT_BYTES);
        if (stream_own) stream(own + done, next_slot(self), in + done, n);
        else copy(next_slot(self), in + done, n);
        STEP(self);
        for (int rank = 0; rank < self->size; rank++) {
            if (rank == self->rank && (stream_own || own == in)) continue;
            if (stream_all) stream(out + rank * bytes + done, NULL, slot_of(self, rank), n);
            else copy(out + rank * bytes + done, slot_of(self, rank), n);
        }
    } while ((done += SLOT_BYTES) < bytes);
    return DONE;
}

static Outcome broadcast(Channel *self, const uint64_t *args) {
    char *data = (char *)args[0];
    size_t bytes = args[1], done = 0;
    int root = (int)args[2];
    do {
        size_t n = window(bytes, done, SLOT_BYTES);
        if (self->rank == root) copy(next_slot(self), data + done, n);
        STEP(self);
        if (self->rank != root) copy(data + done, slot_of(self, root), n);
    } while ((done += SLOT_BYTES) < bytes);
    return DONE;
}

static Outcome all_to_all(Channel *self, const uint64_t *args) {
    const uint64_t *sent = (const uint64_t *)args[2], *received = sent + self->size;
    size_t longest = args[3], share = compartment(self), done = 0;
    do {
        const char *in = (const char *)args[0];
        char *out = (char *)args[1];
        for (int rank = 0; rank < self->size; in += sent[rank++])
            copy(next_slot(self) + rank * share, in + done, window(sent[rank], done, share));
        STEP(self);
        for (int rank = 0; rank < self->size; out += received[rank++])
            copy(out + done, slot_of(self, rank) + self->rank * share, window(received[rank], done, share));
    } while ((done += share) < longest);
    return DONE;
}

/* ---- Python ---- */

typedef Outcome Collective(Channel *, const uint64_t *);

static PyObject *run(Channel *self, Collective *collective, PyObject *const *args, Py_ssize_t given, Py_ssize_t wanted) {
    uint64_t values[5];
    if (given != wanted) return PyErr_Format(PyExc_TypeError, "expected %zd integers, got %zd", wanted, given);
    for (Py_ssize_t i = 0; i < given; i++) values[i] = PyLong_AsUnsignedLongLongMask(args[i]);
    if (PyErr_Occurred()) return NULL;
    if (self->released)
        return PyErr_Format(PyExc_RuntimeError, "A collective was called while another, in a second thread or under a "
                                                "signal handler, was using the same group. Give each its own group.");
    self->digest = values[0];
    self->digest_sent = false;
    self->released = PyThreadState_Get();
    PyEval_SaveThread();
    Outcome outcome = collective(self, values + 1);
    PyEval_RestoreThread(self->released);
    self->released = NULL;
    return outcome == RAISED ? NULL : PyBool_FromLong(outcome == DONE);
}

#define FOR_EACH_COLLECTIVE(X) \
    X(barrier, 1) X(all_reduce, 4) X(reduce_scatter, 5) X(all_gather, 4) X(broadcast, 4) X(all_to_all, 5)
#define DEFINE_METHOD(name, arity)                                                            \
    static PyObject *method_##name(PyObject *self, PyObject *const *args, Py_ssize_t given) { \
        return run((Channel *)self, name, args, given, arity);                                \
    }
#define LIST_METHOD(name, arity) {#name, (PyCFunction)(void (*)(void))method_##name, METH_FASTCALL, NULL},

FOR_EACH_COLLECTIVE(DEFINE_METHOD)

static PyObject *method_is_behind(PyObject *object, PyObject *argument) {
    Channel *self = (Channel *)object;
    long rank = PyLong_AsLong(argument);
    if (rank < 0 || rank >= self->size) return PyErr_Format(PyExc_IndexError, "no rank %R in this channel", argument);
    return PyBool_FromLong(is_behind(self, (int)rank));
}

static void channel_dealloc(PyObject *object) {
    Channel *self = (Channel *)object;
    PyTypeObject *type = Py_TYPE(object);
    PyBuffer_Release(&self->memory);
    Py_XDECREF(self->on_wait);
    PyObject_Free(object);
    Py_DECREF(type);
}

static PyObject *channel_new(PyTypeObject *type, PyObject *args, PyObject *Py_UNUSED(keywords)) {
    Channel *self = (Channel *)PyType_GenericAlloc(type, 0);
    PyObject *on_wait;
    if (!self) return NULL;
    if (PyArg_ParseTuple(args, "w*iilO", &self->memory, &self->rank, &self->size, &self->spin_ns, &on_wait)) {
        self->posts = self->memory.buf;
        self->on_wait = Py_NewRef(on_wait);
        if (2 <= self->size && self->size <= MOST_RANKS && 0 <= self->rank && self->rank < self->size &&
            (size_t)self->memory.len >= self->size * sizeof(Post))
            return (PyObject *)self;
        PyErr_Format(PyExc_ValueError, "this memory can't serve rank %d of %d", self->rank, self->size);
    }
    Py_DECREF(self);
    return NULL;
}

static PyMethodDef methods[] = {FOR_EACH_COLLECTIVE(LIST_METHOD){"is_behind", method_is_behind, METH_O, NULL}, {0}};
static PyType_Slot slots[] = {{Py_tp_new, channel_new}, {Py_tp_dealloc, channel_dealloc}, {Py_tp_methods, methods}, {0}};
static PyType_Spec spec = {"instep.distributed.transport._channel.Channel", sizeof(Channel), 0, Py_TPFLAGS_DEFAULT, slots};
static PyModuleDef definition = {PyModuleDef_HEAD_INIT, .m_name = "_channel", .m_size = -1};

PyMODINIT_FUNC PyInit__channel(void) {
    PyObject *module = PyModule_Create(&definition), *type = PyType_FromSpec(&spec), *names = PyTuple_New(REDUCER_COUNT);
    for (int i = 0; names && i < REDUCER_COUNT; i++)
        PyTuple_SetItem(names, i, Py_BuildValue("ss", REDUCERS[i].dtype, REDUCERS[i].reduction));
    if (PyErr_Occurred() || PyModule_AddObjectRef(module, "Channel", type) ||
        PyModule_AddObjectRef(module, "REDUCERS", names) ||
        PyModule_AddIntConstant(module, "BYTES_PER_RANK", sizeof(Post)) || PyModule_AddIntMacro(module, MOST_RANKS))
        Py_CLEAR(module);
    Py_XDECREF(type);
    Py_XDECREF(names);
    return module;
}
