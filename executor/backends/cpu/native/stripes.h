// A stripe is packed from its plain form. simd/unpacking.h reads it back.
#pragma once

#include "formats.h"

namespace specphase {

void store_stripe(const PlainStripe& plain, Format format, StripeShape shape, Pair* lines);

}  // namespace specphase
