#define VARIANT avx512_fp32
#define INSTRUCTIONS "avx512f,avx512bw,avx512vl,fma"
#define LANES 16
#define BF16 0
#include "variant.h"
