#define VARIANT avx2_bf16
#define INSTRUCTIONS "avx2,fma"
#define LANES 8
#define BF16 1
#include "variant.h"
