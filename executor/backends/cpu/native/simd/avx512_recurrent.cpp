#include "avx512.h"

#include "recurrent.h"

constexpr specphase::RecurrentKernels specphase::kAvx512Recurrent = recurrent_table();
