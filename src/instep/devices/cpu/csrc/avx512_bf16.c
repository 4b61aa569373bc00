#include "jobs.h"

#if COMPILES_BF16
#define VARIANT avx512_bf16
#define INSTRUCTIONS "avx512f,avx512bw,avx512vl,avx512bf16,fma"
#define LANES 16
#define BF16 1
#include "variant.h"
#endif
