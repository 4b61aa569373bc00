#include "jobs.h"

#if COMPILES_BF16
#define VARIANT amx_bf16
#define INSTRUCTIONS "avx512f,avx512bw,avx512vl,avx512bf16,fma,amx-tile,amx-bf16"
#define LANES 16
#define BF16 1
#define AMX 1
#include "variant.h"
#endif
