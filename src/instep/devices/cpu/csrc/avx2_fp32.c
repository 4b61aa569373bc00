#define VARIANT avx2_fp32
#define INSTRUCTIONS "avx2,fma"
#define LANES 8
#define BF16 0
#include "variant.h"
