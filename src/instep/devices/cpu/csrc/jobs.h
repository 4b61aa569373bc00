/* The kernels' interface. A job is a kernel's arguments, in fields of eight bytes each. Strides count elements. */

#pragma once

#include <stdatomic.h>

/* An older compiler still builds the other kernels. */
#define COMPILES_BF16 (__GNUC__ >= 11 || __clang_major__ >= 19)

enum { LINE_BYTES = 64 };

/* How many tasks have been taken. It starts at 0, and has a line of the cache to itself. */
typedef struct {
    _Alignas(LINE_BYTES) atomic_long next;
} Tasks;

/* One thread's part of a job. A result never depends on which thread takes which part. */
typedef struct {
    long index, count;
    char *scratch;
    Tasks *tasks; /* one for each part, for jobs that hand out their own tasks */
} Part;

typedef struct {
    const char *name;
    long job_bytes;
    void (*work)(const void *job, Part part);
    long (*scratch_bytes)(const void *job); /* of each part; null if it needs none */
} Kernel;

/* The kernels for one set of instructions and one type of element. Each list ends in a kernel without a name. */
extern const Kernel avx2_fp32[], avx2_bf16[], avx512_fp32[], avx512_bf16[], amx_bf16[];
