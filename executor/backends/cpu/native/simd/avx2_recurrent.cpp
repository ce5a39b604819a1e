#include "avx2.h"

#include "recurrent.h"

constexpr specphase::RecurrentKernels specphase::kAvx2Recurrent = recurrent_table();
