#include "portable.h"

#include "recurrent.h"

constexpr specphase::RecurrentKernels specphase::kPortableRecurrent = recurrent_table();
